//! Keeps a machine's starting state and its log in a file, and runs them again.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use proto::archive::Item;
use proto::log::Batch;
use proto::wire::Description;

use super::archive::{Kind, Reader, Still, Writer};
use crate::Error;
use crate::engine::EnginePlan;
use crate::vcpu::{Guest, Mismatch, Reproducer};

/// A replica that is killed leaves a recording that is about this much short.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Recorder {
    writer: Writer,
    flushed_at: Instant,
}

impl Recorder {
    pub(crate) fn create(
        path: &Path,
        description: &Description,
        guest: &mut Guest,
    ) -> Result<Self, Error> {
        let machine = Still {
            description: description.clone(),
            image: guest.machine.image().clone(),
            ram: guest.machine.ram().clone(),
            used: guest.changes.used(&mut guest.machine)?.clone(),
            state: guest.state_pieces(u64::MAX)?,
        };
        // It holds the guest's memory, so it is its owner's alone.
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
        let writer =
            file.and_then(|file| Writer::start(file, Kind::Recording, machine, Vec::new()));
        let writer = writer.and_then(|mut writer| writer.flush().map(|()| writer));
        let failed = |error| format!("cannot write the recording {}: {error}", path.display());
        Ok(Self {
            writer: writer.map_err(|e| Error::Input(failed(e)))?,
            flushed_at: Instant::now(),
        })
    }

    pub(crate) fn add(&mut self, batch: &Batch) -> io::Result<()> {
        self.writer.add(&Item::Batch(batch.clone()))?;
        if self.flushed_at.elapsed() >= FLUSH_INTERVAL {
            self.flushed_at = Instant::now();
            self.writer.flush()?;
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.writer.finish()
    }
}

/// Where a replay ended. Every digest on the way was the recorded one.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Replayed {
    pub epochs: u64,
    pub instructions: u64,
    pub digest: String,
    /// Otherwise the recording stops short, as when its replica was killed.
    pub complete: bool,
}

/// A recording's machine, and the batches that it has not run yet.
pub(crate) struct Playback {
    pub guest: Guest,
    reader: Reader,
    complete: bool,
    shown: u64,
}

impl Playback {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let mut reader = Reader::open(path, Kind::Recording)?;
        let (blueprint, _) = reader.machine()?;
        let plan = EnginePlan::matching(&blueprint.description, "the recording's host")?;
        let guest = blueprint.build(&plan, Default::default())?;
        let shown = guest.shared.console().end();
        Ok(Self { guest, reader, complete: false, shown })
    }

    pub(crate) fn next_batch(&mut self) -> Result<Option<Batch>, Error> {
        match self.reader.next()? {
            Some(Item::Batch(batch)) => Ok(Some(batch)),
            Some(Item::End) => {
                self.complete = true;
                Ok(None)
            }
            Some(_) => Err(self.reader.damaged("a second machine follows the first")),
            None => Ok(None),
        }
    }

    /// Writes what the guest has put on its console since the last call.
    pub(crate) fn show(&mut self, console: &mut dyn Write) -> Result<(), Error> {
        let (offset, bytes) = self.guest.shared.console().read(self.shown, u64::MAX);
        self.shown = offset + bytes.len() as u64;
        self.guest.ledger.shown.offset = self.shown;
        console.write_all(&bytes).and_then(|()| console.flush()).map_err(Error::failure)
    }

    pub(crate) fn explain(&self, mismatch: Mismatch) -> Error {
        let what = match mismatch {
            Mismatch::Failed(error) => return error,
            Mismatch::Differs { what, .. } => what,
            Mismatch::Inexact { cause } => format!("an epoch was not exact ({cause})"),
        };
        let epoch = self.guest.machine.epoch();
        Error::failure(format!("the replay differs from the recording at epoch {epoch}: {what}"))
    }

    pub(crate) fn summary(&self) -> Replayed {
        let machine = &self.guest.machine;
        Replayed {
            epochs: machine.epoch(),
            instructions: machine.instructions(),
            digest: format!("{:016x}", machine.digest()),
            complete: self.complete,
        }
    }
}

/// Runs a recording to its end, as fast as it can. It needs no disk and no network.
pub fn replay(path: &Path, console: &mut dyn Write) -> Result<Replayed, Error> {
    let mut playback = Playback::open(path)?;
    while let Some(batch) = playback.next_batch()? {
        let result = Reproducer::default().batch(&mut playback.guest, &batch);
        playback.show(console)?;
        result.map_err(|mismatch| playback.explain(mismatch))?;
    }
    Ok(playback.summary())
}
