//! A hash of what the architecture leaves to the processor's maker, and a guest can see.
//!
//! Copied instructions behave as the host makes them, so replicas whose hosts differ here would
//! diverge.

use std::arch::asm;

use xxhash_rust::xxh3::Xxh3Default;

use crate::arch::flags;

const SAMPLES: [u64; 10] = [
    0,
    1,
    0x11,
    0x80,
    0x7fff,
    0x8000_0000,
    0x3f9d_70a4_4049_0fdb,
    0x0123_4567_89ab_cd09,
    1 << 63,
    u64::MAX,
];

/// Runs each instruction on `RAX`, `RCX` and `RDX`, and hashes them with the flags.
macro_rules! probe {
    ($hash:ident, $a:ident, $b:ident, $flags:ident: $($text:literal)*) => {$({
        let (mut rax, mut rcx, mut rdx, mut rflags) = ($a, $b, $a ^ $b, $flags);
        // SAFETY: the instructions use only the declared registers and the stack, no division
        // can fail, and the x87 stack ends empty.
        unsafe {
            asm!(
                "push rsi", "popfq", $text, "pushfq", "pop rsi",
                inout("rax") rax, inout("rcx") rcx, inout("rdx") rdx, inout("rsi") rflags,
                clobber_abi("C"),
            );
        }
        for word in [rax, rcx, rdx, rflags & flags::ARITHMETIC] {
            $hash.update(&word.to_le_bytes());
        }
    })*};
}

/// Runs each x87 instruction on `RAX / 1000` and `RCX`, and hashes the result and the status.
macro_rules! probe_x87 {
    ($hash:ident, $a:ident, $b:ident: $($text:literal)*) => {$({
        let mut words = [$a, $b, 1000];
        // SAFETY: the instructions stay inside `words`, and leave the unit initialised.
        unsafe {
            asm!(
                "fninit", "fild qword ptr [rdi + 8]", "fild qword ptr [rdi]",
                "fidiv dword ptr [rdi + 16]", $text, "fnstsw [rdi + 16]", "fstp tbyte ptr [rdi]",
                "fninit",
                in("rdi") &mut words, clobber_abi("C"), options(nostack),
            );
        }
        words.iter().for_each(|word| $hash.update(&word.to_le_bytes()));
    })*};
}

/// A hash of the host's behaviour that a guest can see: undefined flags and results, and the
/// approximations of SSE and the x87. Replicas must have the same one.
pub fn fingerprint() -> u64 {
    let mut hash = Xxh3Default::new();
    for (a, b) in SAMPLES.into_iter().flat_map(|a| SAMPLES.map(|b| (a, b))) {
        for before in [0, flags::ARITHMETIC] {
            probe!(hash, a, b, before:
                "and rax, rcx" "or eax, ecx" "xor al, cl" "test rax, rcx"
                "mul cl" "mul rcx" "imul ecx" "imul rax, rcx" "imul ax, cx, 77"
                "mov edx, 0; or rcx, 1; div rcx" "cdq; mov ecx, 7; idiv ecx"
                "shl al, cl" "shl rax, cl" "shr ax, cl" "shr eax, cl" "sar al, cl" "sar rax, cl"
                "rol al, cl" "ror rax, cl" "rcl ax, cl" "rcr eax, cl" "rol eax, 9" "shl eax, 9"
                "shld ax, dx, cl" "shrd ax, dx, cl" "shld rax, rdx, cl" "shrd eax, edx, cl"
                "bsf rax, rcx" "bsr eax, ecx" "tzcnt eax, ecx" "lzcnt rax, rcx"
                "bt rax, rcx" "btc eax, ecx" ".byte 0x66, 0x0f, 0xc8"
                "movq xmm0, rax; rcpps xmm0, xmm0; movq rax, xmm0"
                "movq xmm0, rcx; rsqrtps xmm0, xmm0; movq rax, xmm0"
            );
        }
        probe_x87!(hash, a, b:
            "fsin" "fcos" "fptan; fstp st(0)" "fpatan" "fyl2x" "fyl2xp1" "f2xm1" "fprem"
        );
    }
    hash.digest()
}
