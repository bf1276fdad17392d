//! Runs the operator's fence command for a confined replica, which can start no program.
//!
//! The helper is a process that the replica starts before it confines itself. It learns the command
//! then, and afterwards only whom to fence. Each request and each answer is a line of JSON on a
//! socket. Any new line, or the socket's end, abandons the command that is running.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use proto::cluster::Member;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::Error;

const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
enum Request {
    Fence { number: u64, victim: Member, timeout: Duration },
    Abandon,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    number: u64,
    outcome: Result<(), String>,
}

struct Lines {
    socket: BufReader<UnixStream>,
    partial: Vec<u8>,
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("plain data always serializes");
    line.push(b'\n');
    line
}

impl Lines {
    fn new(socket: net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: BufReader::new(UnixStream::from_std(socket)?), partial: Vec::new() })
    }

    async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.socket.write_all(&encode(message)).await
    }

    /// Cancel-safe.
    async fn recv<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let room = (MAX_LINE_BYTES - self.partial.len()) as u64;
        (&mut self.socket).take(room).read_until(b'\n', &mut self.partial).await?;
        Ok(serde_json::from_slice(&std::mem::take(&mut self.partial))?)
    }
}

/// A replica's end of its helper, which ends once every clone is dropped.
#[derive(Clone)]
pub struct FenceHelper(Arc<Mutex<Line>>);

struct Line {
    lines: Lines,
    asked: u64,
}

/// Abandons the request when dropped, which does no harm once that has been answered.
struct Turn<'a>(&'a mut Lines);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // It fails only if the helper has ended.
        let _ = self.0.socket.get_ref().try_write(&encode(&Request::Abandon));
    }
}

impl FenceHelper {
    /// `program` must call [`FenceHelper::serve`].
    pub fn start(mut program: Command) -> Result<Self, Error> {
        let mut start = || {
            let (ours, theirs) = net::UnixStream::pair()?;
            program.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
            // It lives as long as this process does, so there is never anything to wait for.
            program.spawn().and_then(|_| Lines::new(ours))
        };
        let lines = start().map_err(|error| {
            Error::failure(format!("cannot start the process that runs --fence: {error}"))
        })?;
        Ok(Self(Arc::new(Mutex::new(Line { lines, asked: 0 }))))
    }

    pub(crate) async fn fence(&self, victim: &Member, timeout: Duration) -> Result<(), String> {
        let Line { lines, asked } = &mut *self.0.lock().await;
        *asked += 1;
        let (turn, number) = (Turn(lines), *asked);
        let exchange = async {
            turn.0.send(&Request::Fence { number, victim: victim.clone(), timeout }).await?;
            loop {
                let answer: Answer = turn.0.recv().await?;
                if answer.number == number {
                    return io::Result::Ok(answer.outcome);
                }
            }
        };
        let gone = "the process that runs the fence command has ended; start this replica again";
        exchange.await.unwrap_or_else(|_| Err(gone.into()))
    }

    /// The helper's whole life: runs `command` for each victim named on standard input.
    pub async fn serve(command: &str) -> Result<(), Error> {
        // A replica of the same user could otherwise write to this process's memory through /proc.
        set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(Error::failure)?;
        let socket = io::stdin().as_fd().try_clone_to_owned().map_err(Error::failure)?;
        let mut lines = Lines::new(socket.into()).map_err(Error::failure)?;
        let mut request = lines.recv().await;
        while let Ok(current) = request {
            if let Request::Fence { number, victim, timeout } = current {
                tokio::select! {
                    outcome = backends::fence::run_command(command, &victim, timeout) => {
                        let outcome = outcome.map_err(|error| error.to_string());
                        lines.send(&Answer { number, outcome }).await.map_err(Error::failure)?;
                    }
                    next = lines.recv() => {
                        request = next;
                        continue;
                    }
                }
            }
            request = lines.recv().await;
        }
        Ok(())
    }
}
