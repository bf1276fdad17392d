//! Whether a back end works. One that fails holds its requests and retries; this is how it says so.

use std::time::Instant;

use tokio::sync::watch;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Ok,
    Failing {
        /// One line, with the cause and the cure.
        error: String,
        since: Instant,
    },
}

/// Publishes a [`Health`], and wakes its watchers only when it changes.
#[derive(Default)]
pub(crate) struct Monitor(watch::Sender<Health>);

impl Monitor {
    pub fn watch(&self) -> watch::Receiver<Health> {
        self.0.subscribe()
    }

    /// The first error of an outage stands for all of it.
    pub fn fail(&self, error: impl ToString) {
        self.0.send_if_modified(|health| {
            let begins = *health == Health::Ok;
            if begins {
                *health = Health::Failing { error: error.to_string(), since: Instant::now() };
            }
            begins
        });
    }

    pub fn recover(&self) {
        self.0.send_if_modified(|health| std::mem::take(health) != Health::Ok);
    }
}
