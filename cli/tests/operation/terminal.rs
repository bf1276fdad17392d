//! The console on a pseudo-terminal, and on streams that end.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, Signal, ioctl_tiocsctty, setrlimit, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, LocalModes, tcgetattr};

use crate::support::{ENDLESS, Machine, PATIENT, Place, eventually};

struct Terminal {
    keyboard: File,
    line: File,
}

impl Terminal {
    fn new() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = openpt(flags).unwrap();
        unlockpt(&keyboard).unwrap();
        let line = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        Self { keyboard: keyboard.into(), line: line.into() }
    }

    fn modes(&self) -> (LocalModes, InputModes) {
        let settings = tcgetattr(&self.line).unwrap();
        (settings.local_modes, settings.input_modes)
    }

    /// Starts a machine as this terminal's foreground job, and waits for raw mode.
    fn launch<'a>(&self, place: &'a Place, mut command: Command) -> Machine<'a> {
        command.stdin(self.line.try_clone().unwrap());
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(|| {
                setsid()?;
                setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
                Ok(ioctl_tiocsctty(rustix::stdio::stdin())?)
            });
        }
        let machine = place.launch(command);
        let cooked = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        eventually("raw mode", || (!self.modes().0.intersects(cooked)).then_some(()));
        machine
    }
}

#[test]
fn ctrl_c_goes_to_the_guest_and_ctrl_a_x_quits() {
    for command in ["run".into(), format!("pair {PATIENT}")] {
        let (place, mut terminal) = (Place::new(), Terminal::new());
        let original = terminal.modes();
        let mut machine = terminal.launch(&place, place.machine(&format!("{command} {ENDLESS}")));
        terminal.keyboard.write_all(b"\x03\x1c\x1a\x01\x01x").unwrap();
        let epoch = place.status()["epoch"].as_u64();
        eventually("the guest to run on", || {
            (place.status()["epoch"].as_u64() > epoch).then_some(())
        });
        terminal.keyboard.write_all(b"\x01x").unwrap();
        machine.ends_well();
        assert_eq!(terminal.modes(), original);
    }
}

#[test]
fn the_terminal_is_restored_after_a_signal_or_an_abort() {
    for signal in [Signal::TERM, Signal::HUP, Signal::ABORT, Signal::SEGV] {
        let (place, terminal) = (Place::new(), Terminal::new());
        let original = terminal.modes();
        let mut machine = terminal.launch(&place, place.machine(&format!("run {ENDLESS}")));
        machine.signal(signal);
        let crash = [Signal::ABORT, Signal::SEGV].contains(&signal).then_some(signal.as_raw());
        assert_eq!(machine.wait().signal(), crash);
        assert_eq!(terminal.modes(), original, "{signal:?}");
    }
}

#[test]
fn the_guest_outlives_its_input_and_its_reader() {
    for command in ["run".into(), format!("pair {PATIENT}")] {
        let place = Place::new();
        let mut command = place.machine(&format!("{command} --workload write --rounds 40"));
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let exit = place.launch(command).ends_well();
        assert!(exit["statistics"]["disk_requests"].as_u64() >= Some(40), "{exit}");
    }
}
