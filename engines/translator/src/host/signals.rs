//! Turns the exceptions that a copied instruction raises on the host into exits from compiled code.
//!
//! These are divide errors, floating-point errors and misaligned SSE operands. The handlers belong
//! to the process, but each thread says where its own code is; any other signal goes to the handler
//! that was there before.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

use super::gate::EXIT_TRAP;
use crate::arch::vector;

const SIGNALS: [c_int; 2] = [libc::SIGFPE, libc::SIGSEGV];
const VECTOR_SHIFT: u32 = 32;

static FORMER: OnceLock<[libc::sigaction; 2]> = OnceLock::new();

thread_local! {
    /// The start and end of this thread's compiled code, and its exit routine.
    static CODE: Cell<[u64; 3]> = const { Cell::new([0; 3]) };
}

/// Says which code this thread is about to run.
#[inline]
pub fn announce(code: Range<u64>, exit: u64) {
    CODE.set([code.start, code.end, exit]);
}

/// Says that the code that starts here is being unmapped.
pub fn withdraw(start: u64) {
    if CODE.get()[0] == start {
        CODE.set([0; 3]);
    }
}

/// The position of the instruction in the code cache and its exception, from `RSI` at the exit.
pub fn decode(scratch: u64) -> (u32, u8) {
    (scratch as u32, (scratch >> VECTOR_SHIFT) as u8)
}

/// Installs the handlers once, and lets this thread receive their signals.
pub fn install() {
    FORMER.get_or_init(|| {
        // SAFETY: zeros are a valid `sigaction`, and `handle` is safe to call in a signal handler.
        SIGNALS.map(|signal| unsafe {
            let (mut action, mut former): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, &mut former);
            former
        })
    });
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in SIGNALS {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both to a handler that was installed with SA_SIGINFO.
    let (from_processor, registers) = unsafe {
        ((*info).si_code > 0, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs)
    };
    let [start, end, exit] = CODE.get();
    let rip = registers[libc::REG_RIP as usize] as u64;
    let trap = registers[libc::REG_TRAPNO as usize] as u8;
    let expected = matches!(trap, vector::DE | vector::GP | vector::MF | vector::XM);
    if from_processor && expected && (start..end).contains(&rip) {
        registers[libc::REG_RSI as usize] =
            (u64::from(trap) << VECTOR_SHIFT | (rip - start)) as i64;
        registers[libc::REG_RCX as usize] = EXIT_TRAP.into();
        registers[libc::REG_RIP as usize] = exit as i64;
        return;
    }

    let former = FORMER.get().map(|former| former[usize::from(signal == SIGNALS[1])]);
    match former.filter(|former| ![libc::SIG_DFL, libc::SIG_IGN].contains(&former.sa_sigaction)) {
        Some(former) if former.sa_flags & libc::SA_SIGINFO != 0 => {
            type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
            // SAFETY: SA_SIGINFO says that the handler has this type.
            let handler = unsafe { mem::transmute::<usize, Handler>(former.sa_sigaction) };
            handler(signal, info, context);
        }
        Some(former) => {
            // SAFETY: without SA_SIGINFO, the handler has this type.
            let handler =
                unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(former.sa_sigaction) };
            handler(signal);
        }
        // SAFETY: both calls are allowed in a handler. The signal ends the process on our return.
        None => unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        },
    }
}
