# shellcheck shell=bash
# The bugs that scripts/plant-bugs plants. Add one for each new decision that could lose data.

# The log, the gate and the record.
plant "Outputs leave before the acknowledgement" replication/src/primary/mod.rs \
    '@self.least(|peer| peer.cleared(cx.config.rule))@' 'self.appended()'
plant "Outputs leave before a drop is in the record" replication/src/primary/mod.rs \
    'let gating = self.peers.iter().filter(|peer| @peer.holds_gate()@' \
    'peer.holds_gate() && peer.failed.is_none()'
plant "A backup takes over without the arbiter" replication/src/backup.rs \
    '    @contend(cx)@;' '{ contend(cx); cx.learn(cx.arbiter.proposal()?.clone()); return self.advance(cx) }'
plant "A half-joined backup takes over" replication/src/backup.rs \
    '@return cx.finish(Outcome::NotAdmitted(reason))@;' \
    '{ self.progress = JoinProgress::Ready; cx.record.backups.push(cx.me.clone()) }'
plant "A swap with no answer is taken to have landed" replication/src/replica.rs \
    'if let Some(record) = @stored@ {' 'stored.or(cx.arbiter.proposal().cloned())'
plant "A backup forgets outputs that have not left" replication/src/backup.rs \
    'cx.retire(@released@);' 'stable'
plant "A backup executes what another may lack" replication/src/backup.rs \
    'self.tail.pop(@stable@)' 'Seq::MAX'
plant "A resuming backup drops its tail before it has the new one" replication/src/backup.rs \
    'Link::Replacing { tail: @Tail::new(after)@,' '{ self.tail.replace(Tail::new(after)); Tail::new(after) }'
plant "A joiner is admitted while older outputs are held" replication/src/primary/membership.rs \
    '@cx.gate.released() >= after@ &&' 'true'
plant "Backups follow a winner that left the log" replication/src/primary/takeover.rs \
    '@self.fail_all(Reason::Forked)@;' '()'

# Mirrors.
plant "A mirrored write completes before the backups have it" node/src/node/disks.rs \
    '&& @pending.mirrors.is_empty()@' 'true'
plant "A slow mirror stops counting before the arbiter has removed it" node/src/node/disks.rs \
    '@self.replica.link_lost(self.now, peer)@;' '{ self.forget_mirror(peer, Reason::LinkLost); }'
plant "A resync misses the writes that the guest makes meanwhile" node/src/node/joins.rs \
    '.filter(|&joiner| @self.is_copying(joiner)@)' 'false'
plant "A joiner goes on before its copy is durable" node/src/intake.rs \
    '@flushes.chain([IntakeStep::AwaitDisks, IntakeStep::Finish]).collect()@' 'vec![IntakeStep::Finish]'
plant "A backup takes mirror writes from a former primary" node/src/node/peers.rs \
    'Frame::Mirror(Mirror::Apply { .. }) if @!from_primary@' 'false'

# Starts and joins.
plant "The machine starts from a stale copy" node/src/start/primary.rs \
    '@current_copies(record, position).contains(&own.copy)@' 'true'
plant "A join overwrites a copy that may be newer" node/src/start/join.rs \
    '@is_superseded(own, disk, primary)?@' 'true'
plant "A primary starts although the machine may be running" node/src/start/primary.rs \
    '@may_be_running && !facts.is_vouched_for()@' 'false'
plant "A new run fences nobody" node/src/start/primary.rs \
    'unfenced: @facts.possible_writers()@' 'Vec::new()'
plant "A joiner has another arbiter" node/src/start/join.rs \
    '@record.primary.id != offer.primary@' 'false'
plant "A joiner has another disk than the shared one" node/src/start/join.rs \
    '@locks_reach && !has_fellow@' 'false'
plant "A joiner cannot fence" node/src/start/join.rs \
    '@!needs_fence || has_fence_command || !is_remote@' 'true'
plant "A former backup starts the machine anew" node/src/start/primary.rs \
    'if @facts.has_been_backup@' 'false'
plant "A joiner gets log records that its state already has" node/src/runner/stream.rs \
    '@self.ship_all(cx, now)?@;' '()'

# Takeovers and fences.
plant "Outstanding requests are forgotten at a takeover" node/src/runner/lead.rs \
    'in @cx.guest.machine.outstanding()@' 'Vec::new()'
plant "A driver that does not retry is given an uncertain result" node/src/runner/lead.rs \
    '@outstanding.driver_retries@ &&' 'true'
plant "A failed fence is ignored" replication/src/primary/takeover.rs \
    'if @ok@ { Fence::Done }' 'true'
plant "Only the latest former primary is fenced" replication/src/backup.rs \
    '@record.unfenced.push(former)@;' 'record.unfenced = vec![former]'
plant "The fence command is skipped" node/src/node/fence.rs \
    '_ if @has_command@ &&' 'false'
plant "A former primary on the same host is not killed and awaited" node/src/node/fence.rs \
    'Locality::Here if @needs_fence@' 'false'

# Handovers and snapshots.
plant "Draining ends with requests outstanding" node/src/runner/lead.rs \
    '@cx.guest.machine.outstanding().is_empty()@' 'true'
plant "A primary that has lost a shared disk hands over with no fence" node/src/node/health.rs \
    '=> @Remedy::End@,' 'Remedy::HandOver'
plant "A former primary leaves before its successor runs" replication/src/standby.rs \
    'if @!cx.record.has_backup(cx.me.id)@' 'true'
plant "A machine starts again once any one of its members is gone" node/src/start/gone.rs \
    '@members(record).any(|member| !gone.contains(&member.id))@' \
    'members(record).all(|member| !gone.contains(&member.id))'
plant "A host takes a replica that it cannot see for gone" node/src/start/gone.rs \
    '@owns_address@ && member.address' '!owns_address'
plant "A host fences silent members at once to start the machine" node/src/start/primary.rs \
    '_ => @return StartDecision::Join@,' '()'

# Checkpoints and repairs.
plant "A repair leaves out pages that only the backup changed" node/src/runner/stream.rs \
    'else { @pages.insert(page)@ }' '()'
plant "After a fallback, outputs leave with no checkpoint" node/src/runner/stream.rs \
    '@followed && checkpoints@;' 'followed && checkpoints && !cx.guest.monitor.fell_back'
plant "A backup keeps no outputs" node/src/runner/follow.rs \
    '|output| @output.to_repeat().is_some()@' 'false'
plant "A checkpoint's held packets are not kept" node/src/runner/follow.rs \
    'if @seq > self.outputs_through@ {' 'false'
plant "A mismatch in released output counts as repairable" node/src/runner/follow.rs \
    '@cx.strategy().repairs()@' 'true'
plant "Verified lockstep releases on receipt" node/src/strategy.rs \
    '=> @ReleaseRule::Reproduced@,' 'ReleaseRule::Received'
plant "A checkpoint's pages are applied as they come" node/src/runner/staging.rs \
    '@self.pages.push(unpacked)@' 'guest.machine.write_pages(&unpacked)'

# The console.
plant "Keys that a client repeats are typed twice" node/src/runner/inputs.rs \
    '@guest.monitor.typed(keys.session).unwrap_or_default()@' '0'
plant "A new primary has none of the unread console output" node/src/runner/stream.rs \
    'cx.guest.console.read(@0@, u64::MAX)' 'u64::MAX'

# Votes.
plant "Outputs leave with no majority" replication/src/primary/mod.rs \
    'cleared.min(@self.upheld()@)' 'cleared'
plant "A backup is repaired before the others have voted" replication/src/primary/vote.rs \
    '@self.voters().any(has_yet_to_vote)@' 'false'
plant "A backup goes on from a state that the majority refuted" replication/src/primary/vote.rs \
    '@cx.waiver.covers(ballot.seq)@' 'false'
plant "An outvoted primary leaves while its write is under way" node/src/node/votes.rs \
    '&& @!self.has_shared_request()@' 'true'

# Surveys and live snapshots.
plant "A join skips blocks whose hashes neither host knows" node/src/node/copy.rs \
    '@hash != UNKNOWN_HASH@' 'true'
plant "A snapshot misses the writes that the guest makes meanwhile" node/src/node/disks.rs \
    '@self.copy_to_snapshot(disk, op)@;' '()'
plant "A snapshot misses the pages of its last moment" node/src/runner/lead.rs \
    'copy_state(&@pages@, u64::MAX' 'proto::page_set::PageSet::new(0)'
plant "A snapshot of model 1 holds an outstanding request" node/src/node/snapshot.rs \
    '@!self.config.is_past_v1@' 'false'

# Reads that do not wait at the gate.
plant "A write passes the gate as a read does" node/src/node/reports.rs \
    '@matches!(output, Gated::Disk(DiskRequest { op: DiskOp::Read { .. }, .. }))@' 'is_request(output)'

# Reads that a backup makes on its own copy.
plant "A backup is not sent data that it has yet to read" node/src/node/local_reads.rs \
    '@self.take(request).filter(|&theirs| theirs == hash(data))@.map' 'self.take(request).or(Some(0))'
