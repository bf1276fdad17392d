//! Lets each backup read its own copy of a mirror, so that a large read need not cross the link.
//!
//! The primary passes the read on in order with its writes. The backup keeps what it has read, and
//! answers with a hash. If the primary logs data with that hash, it leaves the data out of that
//! backup's entry. The backup puts it back before the protocol sees the entry.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use proto::cluster::ReplicaId;
use proto::io::{DiskOp, DiskResult, Input, MAX_OUTSTANDING_REQUESTS, RequestId};
use proto::log::{Entry, LogOp};
use proto::settings::Mode;
use proto::wire::{Frame, Mirror, SharedEntry};
use twox_hash::XxHash3_128;

use super::Node;
use crate::effect::Effect;
use crate::event::Ticket;
use crate::notice::PeerError;

/// The most that a backup's disks read at once. The guest's writes may queue behind that.
const MAX_RUNNING_BYTES: usize = 8 << 20;
/// Of a slow backup's rest, to a few seconds.
const MAX_DOUBLINGS: u32 = 6;

/// The latest reads that were passed on over one link, and that no entry has completed yet. Both
/// ends change theirs by the same frames, so a backup never forgets a read before its primary does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Reads<T>(VecDeque<(RequestId, Option<T>)>);

impl<T> Reads<T> {
    fn begin(&mut self, request: RequestId) {
        self.take(request);
        if self.0.len() == MAX_OUTSTANDING_REQUESTS {
            self.0.pop_front();
        }
        self.0.push_back((request, None));
    }

    /// Only a read's first result counts. Returns whether this was it.
    fn finish(&mut self, request: RequestId, result: T) -> bool {
        let open = self.0.iter_mut().find(|(id, result)| *id == request && result.is_none());
        open.map(|(_, slot)| *slot = Some(result)).is_some()
    }

    fn take(&mut self, request: RequestId) -> Option<T> {
        self.0.remove(self.0.iter().position(|(id, _)| *id == request)?)?.1
    }
}

impl Reads<u128> {
    /// On a primary: empties the data of each read that the backup has the same.
    fn leave_out(&mut self, entry: &mut SharedEntry) {
        if !self.0.is_empty() {
            replace_data(entry, |request, data| {
                self.take(request).filter(|&theirs| theirs == hash(data)).map(|_| Bytes::new())
            });
        }
    }
}

impl Reads<Bytes> {
    /// On a backup: fills in the data that was left out. No read is empty otherwise.
    fn put_back(&mut self, entry: &mut SharedEntry) -> Result<(), PeerError> {
        let mut is_whole = true;
        replace_data(entry, |request, data| {
            let own = self.take(request).filter(|_| data.is_empty());
            is_whole &= own.is_some() || !data.is_empty();
            own
        });
        if is_whole { Ok(()) } else { Err(PeerError::MissingRead) }
    }
}

fn hash(data: &[u8]) -> u128 {
    XxHash3_128::oneshot(data)
}

/// Shows `replacement` each read in the entry. Other holders of the entry see no change.
fn replace_data(
    entry: &mut SharedEntry,
    mut replacement: impl FnMut(RequestId, &Bytes) -> Option<Bytes>,
) {
    let Entry::Batch(batch) = &**entry else { return };
    let mut changed = None;
    for (index, record) in batch.records.iter().enumerate() {
        if let &LogOp::Input(Input::Disk { request, result: DiskResult::Data(ref data) }) = record
            && let Some(data) = replacement(request, data)
        {
            changed.get_or_insert_with(|| batch.clone()).records[index] =
                LogOp::Input(Input::Disk { request, result: DiskResult::Data(data) });
        }
    }
    if let Some(batch) = changed {
        *entry = Entry::Batch(batch).into();
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Reader {
    hashes: Reads<u128>,
    /// A backup that has kept the guest waiting is sent the data until this time.
    rests_until: Duration,
    /// How often it has done so, less the reads that it has answered in time.
    misses: u32,
}

impl Reader {
    fn miss(&mut self, now: Duration, first_rest: Duration) {
        // Reads that were late together count once.
        if now >= self.rests_until {
            self.rests_until = now + first_rest * (1 << self.misses);
            self.misses = MAX_DOUBLINGS.min(self.misses + 1);
        }
    }
}

/// What a read counts for against [`MAX_RUNNING_BYTES`], so that tiny ones are bounded too.
fn weight(length: u32) -> usize {
    (length as usize).max(MAX_RUNNING_BYTES / MAX_OUTSTANDING_REQUESTS)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct LocalReads {
    /// As a primary: what each backup has read.
    readers: BTreeMap<ReplicaId, Reader>,
    /// As a backup: what it has read for each primary, and how much its disks are reading.
    kept: BTreeMap<ReplicaId, Reads<Bytes>>,
    running_bytes: usize,
}

impl Node {
    /// Passes a request on if it is a large read of a mirror. Returns the backups that were asked.
    pub(super) fn pass_read_on(
        &mut self,
        request: RequestId,
        disk: u8,
        op: &DiskOp,
    ) -> Vec<ReplicaId> {
        let (&DiskOp::Read { offset, length }, config) = (op, &self.config) else {
            return Vec::new();
        };
        if !config.is_past_v1
            || length < config.min_local_read
            || !config.is_mirror(disk)
            || config.strategy.mode() == Mode::Checkpoint
        {
            return Vec::new();
        }
        let mut asked = self.followers.clone();
        asked.retain(|peer| self.links.contains(peer) && !self.joins.contains_key(peer));
        asked.retain(|&peer| {
            let reader = self.local_reads.readers.entry(peer).or_default();
            let is_rested = self.now >= reader.rests_until;
            if is_rested {
                reader.hashes.begin(request);
                self.out.send(peer, Frame::Mirror(Mirror::Read { request, disk, offset, length }));
            }
            is_rested
        });
        asked
    }

    pub(super) fn backup_has_read(&mut self, peer: ReplicaId, request: RequestId, hash: u128) {
        let is_in_time = self.reader_done(peer, request);
        if let Some(reader) = self.local_reads.readers.get_mut(&peer) {
            reader.hashes.finish(request, hash);
            reader.misses = reader.misses.saturating_sub(is_in_time.into());
        }
    }

    pub(super) fn rest_reader(&mut self, peer: ReplicaId) {
        if let Some(reader) = self.local_reads.readers.get_mut(&peer) {
            reader.miss(self.now, self.config.limits.reader_rest);
        }
    }

    pub(super) fn leave_out_reads(&mut self, backup: ReplicaId, entry: &mut SharedEntry) {
        if let Some(reader) = self.local_reads.readers.get_mut(&backup) {
            reader.hashes.leave_out(entry);
        }
    }

    /// On a backup. A read that it passes over is never answered, so the primary sends the data.
    pub(super) fn read_own_copy(
        &mut self,
        primary: ReplicaId,
        request: RequestId,
        disk: u8,
        offset: u64,
        length: u32,
    ) {
        let reads = &mut self.local_reads;
        if self.config.is_mirror(disk) && reads.running_bytes + weight(length) <= MAX_RUNNING_BYTES
        {
            reads.running_bytes += weight(length);
            reads.kept.entry(primary).or_default().begin(request);
            let ticket = Ticket::LocalRead { primary, request, length };
            self.out.push(Effect::Disk { ticket, disk, op: DiskOp::Read { offset, length } });
        }
    }

    pub(super) fn own_copy_read(
        &mut self,
        primary: ReplicaId,
        request: RequestId,
        length: u32,
        result: DiskResult,
    ) {
        self.local_reads.running_bytes -= weight(length);
        if let DiskResult::Data(data) = result
            && let Some(kept) = self.local_reads.kept.get_mut(&primary)
            && kept.finish(request, data.clone())
        {
            self.out.send(primary, Frame::Mirror(Mirror::HasRead { request, hash: hash(&data) }));
        }
    }

    pub(super) fn put_back_reads(
        &mut self,
        primary: ReplicaId,
        entry: &mut SharedEntry,
    ) -> Result<(), PeerError> {
        match self.local_reads.kept.get_mut(&primary) {
            Some(kept) => kept.put_back(entry),
            None => Reads::default().put_back(entry),
        }
    }

    pub(super) fn forget_reads_of_lost_links(&mut self) {
        self.local_reads.readers.retain(|peer, _| self.links.contains(peer));
        self.local_reads.kept.retain(|peer, _| self.links.contains(peer));
    }
}

#[cfg(test)]
mod tests {
    use proto::log::Batch;

    use super::*;

    fn entry(reads: &[(u64, &'static str)]) -> SharedEntry {
        let record = |&(id, data): &(u64, &'static str)| {
            let (request, result) = (RequestId(id), DiskResult::Data(data.into()));
            LogOp::Input(Input::Disk { request, result })
        };
        Entry::Batch(Batch { records: reads.iter().map(record).collect(), digest: 7 }).into()
    }

    /// Both ends of a link, after the backup has read `own` for each request.
    fn ends(own: impl IntoIterator<Item = (u64, &'static str)>) -> (Reads<u128>, Reads<Bytes>) {
        let (mut hashes, mut kept) = (Reads::default(), Reads::default());
        for (id, data) in own {
            hashes.begin(RequestId(id));
            kept.begin(RequestId(id));
            assert!(kept.finish(RequestId(id), data.into()));
            assert!(hashes.finish(RequestId(id), hash(data.as_bytes())));
        }
        (hashes, kept)
    }

    #[test]
    fn only_what_the_backup_has_the_same_is_left_out() {
        let (mut hashes, mut kept) = ends([(1, "same"), (2, "rotten")]);
        hashes.begin(RequestId(3));
        let logged = entry(&[(1, "same"), (2, "sound"), (3, "unanswered"), (4, "small")]);
        let mut sent = logged.clone();
        hashes.leave_out(&mut sent);
        assert_eq!(sent, entry(&[(1, ""), (2, "sound"), (3, "unanswered"), (4, "small")]));
        assert_eq!(kept.put_back(&mut sent), Ok(()));
        assert_eq!(sent, logged);
        assert!(hashes.0.is_empty() && kept.0.is_empty());
    }

    #[test]
    fn both_ends_forget_the_same_reads() {
        let last = MAX_OUTSTANDING_REQUESTS as u64;
        let (mut hashes, mut kept) = ends((0..=last).map(|id| (id, "data")));
        let mut sent = entry(&[(0, "data"), (1, "data"), (last, "data")]);
        hashes.leave_out(&mut sent);
        assert_eq!(sent, entry(&[(0, "data"), (1, ""), (last, "")]));
        assert_eq!(kept.put_back(&mut sent), Ok(()));
    }

    #[test]
    fn a_backup_that_stays_slow_is_asked_less_and_less_often() {
        let (mut reader, first) = (Reader::default(), Duration::from_secs(1));
        let rests = [(); 8].map(|()| {
            let now = reader.rests_until;
            reader.miss(now, first);
            reader.miss(now, first);
            (reader.rests_until - now).as_secs()
        });
        assert_eq!(rests, [1, 2, 4, 8, 16, 32, 64, 64]);
    }

    #[test]
    fn a_read_keeps_the_data_whose_hash_was_sent() {
        let (_, mut kept) = ends([(1, "first")]);
        assert!(!kept.finish(RequestId(1), "second".into()));
        assert_eq!(kept.take(RequestId(1)), Some("first".into()));
    }

    #[test]
    fn an_entry_that_lacks_data_which_the_backup_has_not_read_is_refused() {
        let (_, mut kept) = ends([(1, "data")]);
        assert_eq!(kept.put_back(&mut entry(&[(1, ""), (2, "")])), Err(PeerError::MissingRead));
    }
}
