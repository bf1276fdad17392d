//! The side table of compiled code: what each exit to Rust means, and the guest's state there.

use std::num::NonZeroU32;

use super::classify::Units;
use super::placement::Swaps;
use super::step::Usage;
use crate::cache::pins::Home;
use crate::canonical::flags::Flags;

/// Which kind of code to continue in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// A region, which runs only if the budget covers its longest path.
    Fast,
    /// A block that checks the budget before each instruction, and each access by itself.
    Exact,
    /// The block that the last run stopped in, or else a region if one starts here. The middle of a
    /// region is not worth another.
    Either,
}

impl Pace {
    /// The first code that `look` finds, of the kinds that will do. It is told whether to look for
    /// an exact block.
    #[inline(always)]
    pub fn find<T>(self, mut look: impl FnMut(bool) -> Option<T>) -> Option<T> {
        match look(self == Self::Exact) {
            None if self == Self::Either => look(true),
            found => found,
        }
    }
}

/// What compiled code expects in `RSI` when it resumes after a miss in the TLB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expects {
    HostAddress,
    /// The host address less the guest address.
    Addend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// A branch to `offset` in this page has no code yet. The detail is its displacement.
    Link(Pace),
    /// The same for a branch to the address in `RSI`. In pinned code, `shortcut` is the branch
    /// that skips the setting of `RSI` if the target is pinned too.
    FarLink { shortcut: Option<NonZeroU32> },
    /// An exact block has spent the budget. The detail is where it can be entered again.
    Spent,
    /// The TLB has nothing for the address in `RSI`. The detail is where to resume.
    Access(Usage, Expects),
    /// The same for a group of accesses. `base` is its bit in the bans.
    Group { span: u16, writes: bool, base: u8, expects: Expects },
    /// The detail is the number of the instruction that Rust must emulate.
    Emulate,
    /// A unit is turned off, or the x87 state is parked. The detail is where to resume.
    Units(Units),
    /// The instruction goes on in the next page, which must still have this identity.
    NextPage(u16),
    /// The next instruction is the last conditional branch of a stretch.
    LastBranch,
    /// A segment does not allow the fetch or the access.
    Limit { stack: bool },
    /// The copied instruction raised an exception on the host.
    Trap,
    /// An access through a window did. The guest's stack pointer has yet to move by `stack_lag`,
    /// and the value of a `borrowed` register is in the context.
    Window { stack_lag: i16, borrowed: bool },
    /// In code for linear windows, the last instruction has moved the stack to where there is none.
    StackOutsideWindows,
}

#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub reason: Reason,
    pub detail: u32,
    /// The guest's instruction, from the start of the page.
    pub offset: u16,
    pub home: Option<Home>,
    /// The instructions before it that the budget has not been charged for; negative if it has
    /// been charged in advance.
    pub uncharged: i8,
    pub swaps: Swaps,
    /// The flags that hold the host's undefined values, which Rust must clear.
    pub undefined_flags: Flags,
}
