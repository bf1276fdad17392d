//! A connection to another replica, as two tasks, so that the node itself never waits for a peer.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use proto::cluster::ReplicaId;
use proto::wire::Frame;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use transport::{Reader, Writer};

use super::{Note, Notes};

/// How long the last frames of a closed link get to leave.
const LINGER: Duration = Duration::from_secs(1);
/// Frames are gathered up to this size for one system call.
const FLUSH_BYTES: usize = 256 << 10;

enum Outbound {
    Frame(Frame, Instant),
    /// Keeps its place in the order while it is being made.
    Later(Pin<Box<dyn Future<Output = Option<Frame>> + Send>>),
    Flushed(oneshot::Sender<()>),
    Close,
}

/// The sending end of a link. Whatever is sent after the link has broken is forgotten.
#[derive(Clone)]
pub(super) struct Outbox {
    queue: mpsc::UnboundedSender<Outbound>,
    backlog: Arc<AtomicUsize>,
}

impl Outbox {
    fn push(&self, item: Outbound) {
        self.backlog.fetch_add(1, Relaxed);
        drop(self.queue.send(item));
    }

    pub(super) fn send(&self, frame: Frame) {
        self.push(Outbound::Frame(frame, Instant::now()));
    }

    pub(super) fn send_later(&self, frame: impl Future<Output = Option<Frame>> + Send + 'static) {
        self.push(Outbound::Later(Box::pin(frame)));
    }

    /// Resolves once all that was sent before is with the kernel, or to an error if the link broke.
    pub(super) fn flushed(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.push(Outbound::Flushed(sender));
        receiver
    }

    /// How many frames wait.
    pub(super) fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }
}

/// Dropping it cuts the connection at once.
pub(super) struct Link {
    pub outbox: Outbox,
    tasks: JoinSet<()>,
}

/// What all of a node's links share.
#[derive(Clone)]
pub(super) struct Wiring {
    pub notes: Notes,
    pub delay: Duration,
    /// Bytes of entries, sent or received.
    pub log_bytes: Arc<AtomicU64>,
}

impl Link {
    pub(super) fn start(peer: ReplicaId, reader: Reader, writer: Writer, wiring: &Wiring) -> Self {
        let (queue, items) = mpsc::unbounded_channel();
        let outbox = Outbox { queue, backlog: Arc::default() };
        let mut tasks = JoinSet::new();
        tasks.spawn(read(peer, reader, wiring.clone()));
        let writing = write(writer, items, outbox.backlog.clone(), wiring.clone());
        // The reader reports a broken link, after all that the peer had sent.
        tasks.spawn(async { drop(writing.await) });
        Self { outbox, tasks }
    }

    /// Lets the queued frames leave, and the peer read them.
    pub(super) async fn close(mut self) {
        self.outbox.push(Outbound::Close);
        let both = async { while self.tasks.join_next().await.is_some() {} };
        drop(tokio::time::timeout(LINGER, both).await);
    }
}

fn is_entry(frame: &Frame) -> bool {
    matches!(frame, Frame::Protocol(replication::Message::Entry { .. }))
}

async fn read(peer: ReplicaId, mut reader: Reader, wiring: Wiring) {
    loop {
        let before = reader.bytes_received();
        match reader.recv().await {
            Ok(frame) => {
                if is_entry(&frame) {
                    wiring.log_bytes.fetch_add(reader.bytes_received() - before, Relaxed);
                }
                wiring.notes.send(Note::Frame { peer, frame }).await;
            }
            Err(error) => return wiring.notes.send(Note::LinkLost { peer, error }).await,
        }
    }
}

async fn write(
    mut writer: Writer,
    mut items: mpsc::UnboundedReceiver<Outbound>,
    backlog: Arc<AtomicUsize>,
    wiring: Wiring,
) -> Result<(), transport::Error> {
    while let Some(item) = items.recv().await {
        backlog.fetch_sub(1, Relaxed);
        match item {
            Outbound::Frame(frame, sent) => {
                if sent.elapsed() < wiring.delay {
                    writer.flush().await?;
                    sleep_precisely(sent + wiring.delay).await;
                }
                let before = writer.queued_bytes();
                writer.queue(&frame)?;
                if is_entry(&frame) {
                    wiring.log_bytes.fetch_add((writer.queued_bytes() - before) as u64, Relaxed);
                }
            }
            Outbound::Later(frame) => {
                writer.flush().await?;
                if let Some(frame) = frame.await {
                    writer.queue(&frame)?;
                }
            }
            Outbound::Flushed(done) => {
                writer.flush().await?;
                let _ = done.send(());
            }
            Outbound::Close => break,
        }
        if items.is_empty() || writer.queued_bytes() >= FLUSH_BYTES {
            writer.flush().await?;
        }
    }
    writer.shutdown().await
}

/// tokio's timers count whole milliseconds, which is more than a simulated link's delay.
async fn sleep_precisely(until: Instant) {
    let sleep = move || {
        crate::host::sharpen_timers();
        std::thread::sleep(until.saturating_duration_since(Instant::now()));
    };
    drop(crate::host::blocking(sleep).await);
}
