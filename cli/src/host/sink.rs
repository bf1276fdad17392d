//! A thread that takes writes which may block, so that the runtime's thread never does.

use tokio::sync::{mpsc, oneshot};
use vmm::Error;

pub struct Sink<T> {
    sender: mpsc::Sender<T>,
    finished: oneshot::Receiver<()>,
}

impl<T: Send + 'static> Sink<T> {
    pub fn spawn(
        name: &str,
        capacity: usize,
        mut write: impl FnMut(T) + Send + 'static,
    ) -> Result<Self, Error> {
        let (sender, mut items) = mpsc::channel(capacity);
        let (running, finished) = oneshot::channel();
        spawn_thread(name, move || {
            while let Some(item) = items.blocking_recv() {
                write(item);
            }
            drop((write, running));
        })?;
        Ok(Self { sender, finished })
    }

    pub fn sender(&self) -> &mpsc::Sender<T> {
        &self.sender
    }

    /// Drops the item if the queue is full: a stuck reader must not stop the guest.
    pub fn offer(&self, item: T) {
        let _ = self.sender.try_send(item);
    }

    /// Returns once every sender is gone and everything is written.
    pub async fn close(self) {
        drop(self.sender);
        let _ = self.finished.await;
    }
}

pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    match std::thread::Builder::new().name(name.into()).spawn(work) {
        Ok(_) => Ok(()),
        Err(error) => {
            Err(Error::Failure(format!("cannot start a thread: {error}; check ulimit -u")))
        }
    }
}
