//! `bench` reports every cell that it was asked for. Nothing here depends on how fast they were.

use serde_json::Value;

use crate::support::Place;

#[test]
fn a_small_sweep_has_every_cell_and_leaves_only_its_picture() {
    let place = Place::new();
    let output = place.succeed(
        "bench --workload cpu,write --epochs 385000,4K --protocol revised --engine translator \
         --repetitions 1 --run-time 5ms --json --svg np.svg",
    );
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let rows = report["results"].as_array().unwrap();
    let cell = |row: &Value| format!("{} {} {}", row["workload"], row["protocol"], row["epoch"]);
    let cells: Vec<_> = rows.iter().map(|row| cell(row).replace('"', "")).collect();
    let expected =
        ["cpu revised 4096", "cpu revised 385000", "write revised 4096", "write revised 385000"];
    assert_eq!(cells, expected);
    for (index, row) in rows.iter().enumerate() {
        let baseline = &report["baselines"][index / 2];
        for (ratio, time) in [("np", "host_seconds"), ("np_replication", "unprotected_seconds")] {
            let seconds = row[ratio].as_f64().unwrap() * baseline[time].as_f64().unwrap();
            assert!((seconds / row["seconds"].as_f64().unwrap() - 1.0).abs() < 1e-9, "{row}");
        }
        assert!(row["log_mbit_per_second"].as_f64() > Some(0.0) && row["np_predicted"].is_f64());
        assert_eq!(row["disk_request_us"].is_f64(), row["workload"] == "write");
    }
    assert_eq!([&report["models"][0]["model"], &report["models"][1]["model"]], ["cpu", "io"]);
    assert!(report["recommendations"][0]["epoch"].is_u64());
    assert!(place.read("np.svg").starts_with("<svg"));
    assert_eq!(place.list("tmp"), [""; 0]);
}

#[test]
fn bad_input_is_refused_before_anything_is_measured() {
    let place = Place::new();
    place.refuse("bench --workload dhrystone", 2, "cpu, read, write, gzip");
    place.refuse("bench --epochs 4K,0", 2, "an epoch has");
    place.refuse("bench --svg missing/np.svg", 2, "check --svg");
    place.refuse("bench --workload xz --svg np.svg", 2, "needs a Linux guest");
    place.refuse("bench --linux tmp --workload cpu", 2, "drop --linux");
    place.refuse("bench network --linux tmp", 2, "has no vmlinuz");
    place.refuse("bench join --memory 1000T", 2, "use less --memory");
    place.refuse("bench --engine translator --counter pmu", 2, "--counter is for");
    assert_eq!(place.list(""), ["tmp"]);
}
