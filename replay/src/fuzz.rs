//! Seeded damage to snapshots and recordings. `UNDERSTUDY_FUZZ=N` multiplies the seeds.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use archive::{Kind, Reader, Writer};
use fastrand::Rng;
use guests::{Job, Workload};
use proto::archive::Item;
use proto::codec::Version;
use proto::log::Piece;
use proto::wire::Transfer;
use tempfile::TempDir;

use super::playback::Playback;
use vmm::config::{DiskConfig, EngineChoice, Launch, Role, Source};
use vmm::{Config, Error, Handle};

/// A changed guest may never end, so each case gets only this many slices of this length.
const SLICES: usize = 300;
const SLICE: u64 = 1000;

fn seeds(count: u64) -> std::ops::Range<u64> {
    0..count * std::env::var("UNDERSTUDY_FUZZ").map_or(1, |factor| factor.parse().unwrap())
}

fn plain_disk(path: PathBuf) -> DiskConfig {
    DiskConfig { path, ..DiskConfig::default() }
}

fn config(source: Source, disk: PathBuf) -> Config {
    let launch = Launch {
        source,
        board: Default::default(),
        model: None,
        cloud_init: None,
        cpu: None,
        engine: EngineChoice::Translator,
        counter: Default::default(),
        epoch_length: Some(SLICE),
        protocol: Default::default(),
        mode: Default::default(),
        verified: false,
    };
    Config {
        role: Role::Alone(launch),
        listen: None,
        advertise: None,
        second_listen: None,
        join_bandwidth: None,
        key: None,
        arbiter: None,
        cold_start: None,
        arbiter_access: Default::default(),
        name: String::new(),
        fence: None,
        timeout: None,
        disks: vec![plain_disk(disk)],
        nets: Vec::new(),
        record: None,
        simulation: Default::default(),
    }
}

/// A folder with `rec`, the recording of a guest that writes to its disk, and that file's items.
fn recorded() -> (TempDir, Vec<Item>) {
    let (folder, job) =
        (tempfile::tempdir().unwrap(), Job { workload: Workload::Write, rounds: 8, seed: 1 });
    let (path, recording) = (folder.path().join("disk"), folder.path().join("rec"));
    job.prepare_disk(&path).unwrap();
    let cmdline = job.cmdline();
    let source = Source::Boot { kernel: None, initramfs: None, cmdline, memory_bytes: None };
    let config = Config { record: Some(recording.clone()), ..config(source, path) };
    let (_handle, controls, _events) = Handle::new();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(vmm::run(config, controls)).unwrap();
    let mut reader = Reader::open(&recording, Kind::Recording).unwrap();
    (folder, std::iter::from_fn(|| reader.next_item().unwrap()).collect())
}

/// A snapshot of the machine that a recording starts with.
fn as_snapshot(items: &[Item]) -> Vec<Item> {
    let mut items = items.to_vec();
    items.retain(|item| !matches!(item, Item::Batch(_)));
    let Item::Header { disk_digests, .. } = &mut items[0] else { panic!("no header") };
    disk_digests.push(0);
    items
}

fn encode(items: &[Item]) -> Vec<Vec<u8>> {
    items.iter().map(|item| postcard::to_stdvec(item).unwrap()).collect()
}

fn write(path: &Path, kind: Kind, items: &[Vec<u8>]) {
    let mut writer = Writer::new(File::create(path).unwrap(), kind, Version::NEWEST).unwrap();
    items.iter().for_each(|item| writer.add_encoded(item).unwrap());
    writer.flush().unwrap();
}

/// Changes a byte, or puts an extreme number in place of the one that starts there.
fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..bytes.len());
    if rng.bool() {
        return bytes[at] ^= 1 << rng.u8(..8);
    }
    let length = bytes[at..].iter().position(|&byte| byte < 0x80).map_or(0, |last| last + 1);
    let power = 1u64 << rng.u8(..64);
    let number = rng.choice([0, power, power - 1, u32::MAX.into(), u64::MAX]).unwrap();
    bytes.splice(at..at + length, postcard::to_stdvec(&number).unwrap());
}

/// The items of a file that a hostile program wrote, with all of its checksums right.
fn forge(items: &[Item], rng: &mut Rng) -> Vec<Vec<u8>> {
    let mut encoded = encode(items);
    let state = |item: &Item| matches!(item, Item::Transfer(Transfer::Piece(Piece::State(_))));
    let [any, other] = [(); 2].map(|()| rng.usize(..items.len()));
    match rng.u8(..10) {
        0 => drop(encoded.remove(any)),
        1 => encoded.insert(other, encoded[any].clone()),
        2 | 3 => mutate(&mut encoded[0], rng),
        4..7 => mutate(&mut encoded[any], rng),
        _ => {
            // Inside the lengths that enclose it, or it would never be looked at.
            let index = items.iter().position(state).unwrap();
            let Item::Transfer(Transfer::Piece(Piece::State(bytes))) = &items[index] else {
                unreachable!()
            };
            let mut state: proto::log::State = postcard::from_bytes(bytes).unwrap();
            let mut machine = state.machine.to_vec();
            mutate(&mut machine, rng);
            state.machine = machine.into();
            state.console_offset = rng.choice([0, 0, 1 << 63, u64::MAX]).unwrap();
            let piece = Piece::State(postcard::to_stdvec(&state).unwrap().into());
            encoded[index] = postcard::to_stdvec(&Item::Transfer(Transfer::Piece(piece))).unwrap();
        }
    }
    encoded
}

/// Whether the recording ended, and did so in good order.
fn play(path: &Path) -> Result<bool, Error> {
    let mut console = std::io::sink();
    let mut playback = Playback::open(path, &mut console)?;
    for _ in 0..SLICES {
        if !playback.advance(SLICE)? {
            return Ok(playback.finish()?.complete);
        }
    }
    Ok(false)
}

fn restore(path: &Path) -> Result<(), Error> {
    let (blueprint, _) = archive::read_snapshot(path)?;
    let mut guest = vmm::build_stored(blueprint)?;
    (0..SLICES).try_for_each(|_| guest.machine.0.run_part(SLICE).map(drop).map_err(Error::failure))
}

#[test]
fn no_damaged_file_passes_for_a_whole_one() {
    let (folder, items) = recorded();
    let [recording, snapshot, bad] = ["rec", "snap", "bad"].map(|name| folder.path().join(name));
    write(&snapshot, Kind::Snapshot, &encode(&as_snapshot(&items)));
    assert_eq!((play(&recording), restore(&snapshot)), (Ok(true), Ok(())));

    for seed in seeds(100) {
        let (mut rng, is_recording) = (Rng::with_seed(seed), seed % 2 == 0);
        let mut bytes = fs::read(if is_recording { &recording } else { &snapshot }).unwrap();
        // Most of a file is memory, so its two ends get more than their share.
        let reach = rng.choice([200, bytes.len()]).unwrap();
        let distance = rng.usize(..reach);
        let at = if rng.bool() { distance } else { bytes.len() - 1 - distance };
        match rng.u8(..4) {
            0 => bytes.truncate(at),
            1 => drop(bytes.remove(at)),
            2 => bytes.insert(at, rng.u8(..)),
            _ => bytes[at] ^= 1 << rng.u8(..8),
        }
        fs::write(&bad, bytes).unwrap();
        let outcome = if is_recording { play(&bad) } else { restore(&bad).map(|()| true) };
        assert!(matches!(outcome, Ok(false) | Err(Error::Input(_))), "seed {seed}: {outcome:?}");
    }
}

#[test]
fn a_snapshot_that_overstates_its_disk_is_refused() {
    let (folder, recording) = recorded();
    let (path, disk) = (folder.path().join("snap"), folder.path().join("disk"));
    let contents = b"a disk of one block".repeat(512);
    fs::write(&disk, &contents).unwrap();
    let digest = twox_hash::XxHash3_128::oneshot(&[&0u64.to_le_bytes()[..], &contents].concat());
    for factor in [1, 2] {
        let mut items = as_snapshot(&recording);
        let Item::Header { description, disk_digests, .. } = &mut items[0] else { panic!() };
        description.spec.disks[0].bytes = contents.len() as u64 * factor;
        disk_digests[0] = digest;
        write(&path, Kind::Snapshot, &encode(&items));
        let restore = config(Source::Snapshot(path.clone()), disk.clone());
        assert_eq!(vmm::check(&restore).is_ok(), factor == 1);
    }
}

#[test]
fn a_forged_file_is_refused_in_one_line_or_runs_harmlessly() {
    let (folder, recording) = recorded();
    let (snapshot, path) = (as_snapshot(&recording), folder.path().join("bad"));
    let mut refused = 0;
    for seed in seeds(300) {
        let mut rng = Rng::with_seed(seed);
        let outcome = if seed % 2 == 0 {
            write(&path, Kind::Recording, &forge(&recording, &mut rng));
            play(&path).map(drop)
        } else {
            write(&path, Kind::Snapshot, &forge(&snapshot, &mut rng));
            restore(&path)
        };
        if let Err(error) = outcome {
            assert!(!error.to_string().contains(char::is_control), "seed {seed}: {error:?}");
            refused += 1;
        }
    }
    assert!((1..seeds(300).end).contains(&refused), "the forgeries are all of one kind");
}
