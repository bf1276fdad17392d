//! `--config` describes the same machine as flags do.

use std::fs;

use guests::{Job, Report, Workload};

use crate::support::{Place, text};

const JOB: Job = Job { workload: Workload::Write, rounds: 8, seed: 7 };
const FILE: &str = "\u{feff}# As Notepad saves it\r\nworkload = 'write'\r\nrounds = 8\r\nseed = 7\r\n\
    memory = '0.125 GiB'\r\nepoch = '4k'\r\nevents = '../events'\r\n[[disk]]\r\npath = 'a.img'\r\n";

#[test]
fn a_utf16_file_in_another_folder_starts_its_machine_and_flags_win() {
    let place = Place::new();
    fs::create_dir(place.path("vm")).unwrap();
    place.write("vm/vm.toml", FILE.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for (command, epoch_length) in [("run", 4096), ("pair --timeout 30s --epoch 1000", 1000)] {
        JOB.prepare_disk(&place.path("vm/a.img")).unwrap();
        let output = place.succeed(&format!("{command} --config vm/vm.toml"));
        assert_eq!(Report::parse(&text(&output.stdout)).unwrap().checksum, JOB.expected().checksum);
        assert!(JOB.check_disk(&place.path("vm/a.img")).unwrap());
        assert_eq!(place.events("started").pop().unwrap()["epoch_length"], epoch_length);
    }
}

#[test]
fn a_bad_file_is_named_with_its_line() {
    let place = Place::new();
    place.refuse("run --config vm.toml", 2, "vm.toml: cannot read it");
    place.write("vm.toml", "# A machine\nkernel = 'k'\nmemroy = '1G'\n");
    place.refuse(
        "pair --config vm.toml",
        2,
        "line 3: unknown key 'memroy'; the nearest is 'memory'",
    );
    place.write("vm.toml", vec![b' '; (1 << 20) + 1]);
    place.refuse("run --config vm.toml", 2, "over 1 MiB");
}
