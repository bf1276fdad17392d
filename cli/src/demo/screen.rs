//! How the demo looks: in colour on a terminal, and as plain text elsewhere.

use std::io::IsTerminal;

use clap::builder::styling::{AnsiColor, Style};

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const RED: Style = AnsiColor::Red.on_default().bold();
const GREEN: Style = AnsiColor::Green.on_default().bold();

#[derive(Clone, Copy)]
pub struct Screen {
    colour: bool,
}

#[derive(Clone, Copy)]
pub enum Tone {
    /// A line of the guest's console.
    Guest,
    Alarm,
    Relief,
}

impl Screen {
    pub fn new() -> Self {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        Self { colour: std::io::stdout().is_terminal() && !refused }
    }

    fn paint(self, style: Style, text: &str) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.into() }
    }

    fn line(self, text: String) {
        // The exit status gives the verdict even if nobody reads this.
        let _ = crate::host::print(text);
    }

    pub fn heading(self, title: &str, explanation: &str) {
        self.line(format!("\n{}: {explanation}", self.paint(BOLD, title)));
    }

    pub fn note(self, text: &str) {
        self.line(format!("   {text}"));
    }

    pub fn moment(self, epoch: u64, tone: Tone, text: &str) {
        let text = match tone {
            Tone::Guest => format!("{} {text}", self.paint(DIM, "guest>")),
            Tone::Alarm => self.paint(RED, text),
            Tone::Relief => self.paint(GREEN, text),
        };
        self.line(format!("   {}  {text}", self.paint(DIM, &format!("epoch {epoch:>5}"))));
    }

    /// `expected` says what a pass looks like.
    pub fn finding(self, name: &str, passed: bool, expected: &str) {
        self.line(if passed {
            format!("   {}    {name:10}{expected}", self.paint(GREEN, "ok"))
        } else {
            format!("   {}  {name:10}not as it should be: {expected}", self.paint(RED, "FAIL"))
        });
    }

    pub fn conclusion(self, passed: bool, text: &str) {
        let verdict = if passed { self.paint(GREEN, "PASS") } else { self.paint(RED, "FAIL") };
        self.line(format!("\n{verdict}: {text}"));
    }
}
