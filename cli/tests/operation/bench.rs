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
fn a_report_says_that_the_cores_were_swapped() {
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return harness::testing::skip("it needs two cores");
    }
    let output = Place::new().succeed(
        "bench --workload cpu --epochs 4K --protocol revised --engine translator --swap-cores \
         --repetitions 1 --run-time 60ms",
    );
    let report = harness::testing::text(&output.stdout);
    assert!(report.contains("change cores") && report.contains("Over two at once"), "{report}");
}

#[test]
fn bad_input_is_refused_before_anything_is_measured() {
    let place = Place::new();
    place.refuse("bench --workload dhrystone", 2, "cpu, read, write, python");
    place.refuse("bench --epochs 4K,0", 2, "an epoch has");
    place.refuse("bench --svg missing/np.svg", 2, "check --svg");
    place.refuse("bench --workload xz --svg np.svg", 2, "needs a Linux guest");
    place.refuse("bench --linux tmp --workload cpu", 2, "drop --linux");
    place.refuse("bench --linux tmp --swap-cores", 2, "cannot be used with");
    place.refuse("bench network --linux tmp", 2, "has no vmlinuz");
    place.refuse("bench join --memory 1000T", 2, "use less --memory");
    place.refuse("bench --engine translator --counter pmu", 2, "--counter is for");
    assert_eq!(place.list(""), ["tmp"]);
}

/// The built-in guest stands in for a user's, and writes to its disk.
const OWN: &str = "--cmdline 'workload=write rounds=20 seed=1' --engine translator --repetitions 1";

fn blank_disk(place: &Place) {
    place.write("disk.img", []);
    let disk = std::fs::File::options().write(true).open(place.path("disk.img")).unwrap();
    disk.set_len(guests::DISK_BYTES).unwrap();
}

#[test]
fn a_users_guest_is_timed_on_copies_of_its_disks() {
    let place = Place::new();
    blank_disk(&place);
    place.tool("qemu-img", "create -f qcow2 -b disk.img -F raw top.qcow2");
    let sums = || place.tool("cksum", "disk.img top.qcow2");
    let before = sums();
    for disk in ["disk.img,mode=mirror", "top.qcow2,backing=on"] {
        let output = place.succeed(&format!(
            "bench {OWN} --disk {disk} --until checksum --epochs 4K,1M --json --svg np.svg"
        ));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let rows = report["results"].as_array().unwrap();
        let epochs: Vec<_> = rows.iter().map(|row| &row["epoch"]).collect();
        assert_eq!(epochs, [4096, 1 << 20]);
        assert!(rows.iter().all(|row| row["np"].as_f64() > Some(0.0)), "{report}");
        assert!(epochs.contains(&&report["recommendations"][0]["epoch"]), "{report}");
        assert!(place.read("np.svg").contains("time unprotected"));
    }
    assert_eq!(sums(), before);
    assert_eq!(place.list(""), ["disk.img", "np.svg", "tmp", "top.qcow2"]);
    assert_eq!(place.list("tmp"), [""; 0]);
}

#[test]
fn a_client_runs_once_for_each_machine_and_must_succeed() {
    let place = Place::new();
    place
        .write("vm.toml", "cmdline = 'workload=cpu rounds=40000000 seed=1'\nengine = 'translator'");
    let bench = "bench --config vm.toml --repetitions 1 --epochs 1M --ready cpu --client";
    let output = place.succeed(&format!("{bench} 'echo run | tee -a runs'"));
    assert!(crate::support::text(&output.stdout).contains("Recommended epoch, revised: 1M"));
    // The pair, and an unprotected machine at each of two lengths.
    assert_eq!(place.read("runs"), "run\n".repeat(3));
    place.refuse(&format!("{bench} 'echo no luck >&2; exit 3'"), 1, "status: 3): no luck");
}

#[test]
fn a_wrong_request_for_a_users_guest_names_its_cause() {
    let place = Place::new();
    blank_disk(&place);
    place.refuse("bench --disk disk.img", 2, "say what to time");
    place.refuse("bench --from a", 2, "--until");
    place.refuse("bench --client true", 2, "--ready");
    place.refuse("bench --until a --linux tmp", 2, "cannot be used with");
    place.refuse("bench --until a --disk missing.img", 2, "missing.img");
    place.refuse("bench --until a --kernel missing", 2, "missing");
    place.refuse(
        &format!("bench {OWN} --disk disk.img --until never"),
        1,
        "did not show \"never\"",
    );
    place.refuse("bench compare --against missing --linux tmp", 2, "check --against");
}
