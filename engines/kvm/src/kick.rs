//! Signals that bring the vCPU's thread out of `KVM_RUN`: the counter's overflow, and an alarm.
//!
//! Both go to that thread alone. A kick carries no meaning: whoever runs the guest looks at the
//! counter and the clock after every exit, so a late or foreign one costs an exit and nothing else.

use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::{Result, checked, failed};

/// What a descriptor with `O_ASYNC` sends. Unlike a real-time signal, it has no queue to overflow.
const OVERFLOW_SIGNAL: libc::c_int = libc::SIGIO;

struct Mailbox {
    kicked: AtomicBool,
    overflows: AtomicU64,
    /// `immediate_exit` of the vCPU that this thread is about to run.
    immediate_exit: AtomicPtr<u8>,
}

thread_local! {
    // Constant and without a destructor, so that a signal handler may touch it.
    static MAILBOX: Mailbox = const {
        Mailbox {
            kicked: AtomicBool::new(false),
            overflows: AtomicU64::new(0),
            immediate_exit: AtomicPtr::new(null_mut()),
        }
    };
}

extern "C" fn on_signal(signal: libc::c_int) {
    MAILBOX.with(|mailbox| {
        mailbox.kicked.store(true, SeqCst);
        mailbox.overflows.fetch_add(u64::from(signal == OVERFLOW_SIGNAL), SeqCst);
        let flag = mailbox.immediate_exit.load(SeqCst);
        if !flag.is_null() {
            // SAFETY: `interruptible` publishes the pointer only while it is valid.
            unsafe { flag.write_volatile(1) };
        }
    });
}

fn catch(signal: libc::c_int) -> Result<()> {
    // SAFETY: all zeros is a valid action with an empty mask.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    action.sa_sigaction = on_signal as *const () as usize;
    action.sa_flags = libc::SA_RESTART;
    // SAFETY: the handler touches only atomics, and the action outlives the call.
    checked("sigaction", unsafe { libc::sigaction(signal, &action, null_mut()) })?;
    vmm_sys_util::signal::unblock_signal(signal)
        .map_err(|error| failed("pthread_sigmask")(io::Error::other(error.to_string())))
}

/// Prepares the calling thread for a counter's overflows.
pub fn catch_overflows() -> Result<()> {
    catch(OVERFLOW_SIGNAL)
}

/// How many overflow signals this thread has had.
pub fn overflows() -> u64 {
    MAILBOX.with(|mailbox| mailbox.overflows.load(SeqCst))
}

/// Makes `enter` return at once if a kick came since the last call, or comes before `KVM_RUN`.
///
/// # Safety
/// `immediate_exit` must be valid for writes during the call.
pub unsafe fn interruptible<T>(immediate_exit: *mut u8, enter: impl FnOnce() -> T) -> T {
    MAILBOX.with(|mailbox| {
        mailbox.immediate_exit.store(immediate_exit, SeqCst);
        if mailbox.kicked.load(SeqCst) {
            // SAFETY: the caller's promise.
            unsafe { immediate_exit.write_volatile(1) };
        }
        let result = enter();
        mailbox.immediate_exit.store(null_mut(), SeqCst);
        mailbox.kicked.store(false, SeqCst);
        result
    })
}

/// A one-shot timer that kicks the thread that made it.
pub struct Alarm {
    timer: libc::timer_t,
    due: Option<Instant>,
}

impl Alarm {
    pub fn new() -> Result<Self> {
        catch(libc::SIGRTMIN())?;
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = libc::SIGRTMIN();
        // SAFETY: the call has no arguments and cannot fail.
        event.sigev_notify_thread_id = unsafe { libc::gettid() };
        let mut timer = null_mut();
        // SAFETY: both pointers are to our own variables.
        let result = unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) };
        checked("timer_create", result)?;
        Ok(Self { timer, due: None })
    }

    /// Rings after `delay`, and not before.
    pub fn set(&mut self, delay: Duration) -> Result<()> {
        // Zero would disarm the timer.
        let delay = delay.max(Duration::from_nanos(1));
        // Taken first, so that `due` has passed by the time the timer fires.
        self.due = Some(Instant::now() + delay);
        let time = libc::itimerspec {
            it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 },
            it_value: libc::timespec {
                tv_sec: delay.as_secs() as libc::time_t,
                tv_nsec: delay.subsec_nanos().into(),
            },
        };
        // SAFETY: the timer is ours, and `time` outlives the call.
        checked("timer_settime", unsafe { libc::timer_settime(self.timer, 0, &time, null_mut()) })?;
        Ok(())
    }

    /// Whether it has rung, or was never set.
    pub fn is_spent(&self) -> bool {
        self.due.is_none_or(|due| due <= Instant::now())
    }

    /// Sets it unless it is still to ring, which saves a system call on most entries.
    pub fn keep_set(&mut self, delay: Duration) -> Result<()> {
        if self.is_spent() { self.set(delay) } else { Ok(()) }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.timer) };
    }
}
