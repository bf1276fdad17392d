//! A child process of this program: its console lines with their times, its events, and its end.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use vmm::{Error, EventKind, Statistics};

/// Only a hang is silent for this long.
pub const PATIENCE: Duration = Duration::from_secs(300);
const MAX_LINE_BYTES: u64 = 1 << 20;
/// Of console lines, and of events, that nobody has asked for.
const MAX_UNREAD: usize = 16 * 1024;
const EXIT_BAD_INPUT: i32 = 2;

/// A line of the console, without its end, and when it arrived.
pub struct Line {
    pub at: Instant,
    pub text: String,
}

#[derive(Deserialize)]
struct Record {
    #[serde(flatten)]
    kind: EventKind,
    /// `pair` adds these to its `exit`.
    #[serde(default)]
    backup_statistics: Vec<Statistics>,
}

enum Heard {
    Console(Line),
    Stderr(Line),
}

/// What a machine leaves behind.
pub struct Ending {
    pub primary: Statistics,
    pub backups: Vec<Statistics>,
    /// The lines that nobody waited for.
    pub console: Vec<String>,
}

/// Kills the process when dropped.
pub struct Process {
    child: Child,
    heard: Receiver<Heard>,
    lines: VecDeque<Line>,
    events: VecDeque<EventKind>,
    exit: Option<(Statistics, Vec<Statistics>)>,
    /// Why the machine first lost a replica, if it has.
    loss: Option<String>,
    last_words: String,
}

impl Process {
    /// `command` is `primary`, `backup` or `pair`.
    pub fn spawn(mut command: Command) -> Result<Self> {
        command.arg(format!("--supervisor={}", std::process::id()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start a process")?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (sender, heard) = mpsc::channel();
        let process = Self {
            child,
            heard,
            lines: VecDeque::new(),
            events: VecDeque::new(),
            exit: None,
            loss: None,
            last_words: String::new(),
        };
        relay(stdout.expect("it is piped"), sender.clone(), Heard::Console)?;
        relay(stderr.expect("it is piped"), sender, Heard::Stderr)?;
        Ok(process)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn type_line(&mut self, text: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().expect("it is piped");
        stdin.write_all(format!("{text}\n").as_bytes()).map_err(|_| self.early_end())
    }

    pub fn next_line(&mut self) -> Result<Line> {
        self.wait_for(|process| process.lines.pop_front())
    }

    /// Skips events until `pick` takes one.
    pub fn next_event<T>(&mut self, pick: impl Fn(EventKind) -> Option<T>) -> Result<T> {
        self.wait_for(|process| process.poll_event(&pick))
    }

    /// The same, among those that have arrived.
    pub fn poll_event<T>(&mut self, pick: impl Fn(EventKind) -> Option<T>) -> Option<T> {
        self.catch_up();
        std::iter::from_fn(|| self.events.pop_front()).find_map(pick)
    }

    /// Fails if the machine has lost a replica, since its times would then not be a pair's.
    pub fn check_unbroken(&mut self) -> Result<()> {
        self.catch_up();
        match &self.loss {
            Some(why) => bail!("the pair lost a replica while it was being measured: {why}"),
            None => Ok(()),
        }
    }

    pub fn check_running(&mut self) -> Result<()> {
        self.child.try_wait()?.map_or(Ok(()), |_| Err(self.early_end()))
    }

    /// Waits for the process to end by itself.
    pub fn finish(&mut self) -> Result<Ending> {
        while self.listen()? {}
        self.wait()?;
        let (primary, backups) = self.exit.take().context("a replica ended without an event")?;
        Ok(Ending { primary, backups, console: self.lines.drain(..).map(|l| l.text).collect() })
    }

    fn wait_for<T>(&mut self, ready: impl Fn(&mut Self) -> Option<T>) -> Result<T> {
        loop {
            if let Some(found) = ready(self) {
                return Ok(found);
            }
            if !self.listen()? {
                return Err(self.early_end());
            }
        }
    }

    fn catch_up(&mut self) {
        while let Ok(heard) = self.heard.try_recv() {
            self.note(heard);
        }
    }

    /// False once the process has closed both of its streams.
    fn listen(&mut self) -> Result<bool> {
        match self.heard.recv_timeout(PATIENCE) {
            Ok(heard) => self.note(heard),
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
            Err(RecvTimeoutError::Timeout) => bail!("the machine was silent for {PATIENCE:?}"),
        }
        ensure!(
            self.lines.len().max(self.events.len()) <= MAX_UNREAD,
            "the machine prints without end; use a guest from guests/build-linux"
        );
        Ok(true)
    }

    fn note(&mut self, heard: Heard) {
        match heard {
            Heard::Console(line) => self.lines.push_back(line),
            Heard::Stderr(Line { text, .. }) => match serde_json::from_str(&text) {
                Ok(record) => self.note_event(record),
                // An event of `pair`'s own.
                Err(_) if text.starts_with('{') => {}
                Err(_) => self.last_words = text.trim_start_matches("understudy: ").into(),
            },
        }
    }

    fn note_event(&mut self, Record { kind, backup_statistics }: Record) {
        let loss = match &kind {
            EventKind::Exit { statistics, .. } | EventKind::ReplicaExit { statistics, .. } => {
                self.exit = Some((Statistics::clone(statistics), backup_statistics));
                None
            }
            EventKind::BackupLost { reason, .. } | EventKind::Unprotected { reason } => {
                Some(reason.clone())
            }
            EventKind::Takeover { .. } => Some("the backup took over".into()),
            _ => None,
        };
        self.loss = self.loss.take().or(loss);
        self.events.push_back(kind);
    }

    fn wait(&mut self) -> Result<()> {
        let status = self.child.wait().context("cannot wait for a process")?;
        let words = std::mem::take(&mut self.last_words);
        match status.code() {
            Some(0) => Ok(()),
            Some(EXIT_BAD_INPUT) => Err(Error::Input(words).into()),
            Some(_) if !words.is_empty() => Err(anyhow!(words)),
            _ => bail!("a replica ended with {status}"),
        }
    }

    fn early_end(&mut self) -> anyhow::Error {
        self.finish().err().unwrap_or_else(|| anyhow!("the machine ended too soon"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only for a process that has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn relay(
    stream: impl Read + Send + 'static,
    sender: Sender<Heard>,
    wrap: fn(Line) -> Heard,
) -> Result<()> {
    let work = move || {
        let (mut stream, mut bytes) = (BufReader::new(stream), Vec::new());
        while let Ok(1..) = (&mut stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes) {
            let (at, text) = (Instant::now(), String::from_utf8_lossy(&bytes).trim_end().into());
            if sender.send(wrap(Line { at, text })).is_err() {
                return;
            }
            bytes.clear();
        }
    };
    thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}

impl Ending {
    /// Fails unless a backup saw the machine end, in the state in which the primary left it.
    pub fn check_replicas_agree(&self) -> Result<()> {
        ensure!(!self.backups.is_empty(), "no backup followed the machine to its end");
        for backup in &self.backups {
            let (ours, theirs) = (&self.primary.digest, &backup.digest);
            ensure!(
                ours == theirs,
                "the primary ended with digest {ours}, its backup with {theirs}"
            );
        }
        Ok(())
    }
}

/// A replica's memory beyond the guest's own.
pub fn monitor_bytes(statistics: &Statistics) -> u64 {
    statistics.peak_memory_bytes.saturating_sub(statistics.guest_memory_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Process {
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh"]);
        Process::spawn(command).unwrap()
    }

    #[test]
    fn a_childs_bad_input_is_ours() {
        let error = shell("echo 'understudy: no such file' >&2; exit 2").next_line().err().unwrap();
        assert_eq!(error.downcast_ref(), Some(&Error::Input("no such file".into())));
    }

    #[test]
    fn a_lost_backup_spoils_the_run() {
        let mut process = shell(r#"echo '{"event": "unprotected", "reason": "it hung"}' >&2"#);
        process.next_event(Some).unwrap();
        assert!(process.check_unbroken().unwrap_err().to_string().ends_with("it hung"));
    }

    #[test]
    fn replicas_must_end_with_one_digest() {
        let with = |digest: &str| Statistics { digest: digest.into(), ..Statistics::default() };
        let ending = |backups| Ending { primary: with("a"), backups, console: Vec::new() };
        assert!(ending(vec![with("a")]).check_replicas_agree().is_ok());
        assert!(ending(vec![with("b")]).check_replicas_agree().is_err());
        assert!(ending(vec![]).check_replicas_agree().is_err());
    }
}
