//! Spaces out new backups while they keep failing, as they do on a full disk.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(10);

pub struct Backoff {
    pause: Duration,
    until: Instant,
}

impl Backoff {
    pub fn new() -> Self {
        Self { pause: Duration::ZERO, until: Instant::now() }
    }

    /// A replica ended for a reason that its successor may well share.
    pub fn failed(&mut self) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, MAX_PAUSE);
        self.until = Instant::now() + self.pause;
    }

    /// When the next backup may start.
    pub fn until(&self) -> Instant {
        self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit() {
        let mut backoff = Backoff::new();
        let pauses = std::iter::repeat_with(|| {
            backoff.failed();
            backoff.pause.as_millis()
        });
        let expected = [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000];
        assert_eq!(pauses.take(expected.len()).collect::<Vec<_>>(), expected);
    }
}
