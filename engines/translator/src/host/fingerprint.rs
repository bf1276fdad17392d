//! A hash of what the architecture leaves to the processor's maker, and a guest can see.
//!
//! Copied instructions behave as the host makes them, so replicas whose hosts differ here would
//! diverge. Model 2 makes nearly all of it canonical, and its hash covers only the rest.

use std::arch::asm;
use std::hash::Hasher;

use epoch::cpu::Fpu;
use epoch::{CpuLevel, Model};
use twox_hash::XxHash3_64;

use super::cores::BigCores;
use crate::arch::flags;
use crate::canonical;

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
            $hash.write(&word.to_le_bytes());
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
        words.iter().for_each(|word| $hash.write(&word.to_le_bytes()));
    })*};
}

/// Runs each text on a copy of `$vectors` at `RDI`, and hashes the first vector and `MXCSR`.
macro_rules! probe_vectors {
    ($hash:ident, $vectors:ident: $($text:expr)*) => {$({
        let mut vectors: [[u32; 8]; 3] = $vectors;
        let mut mxcsr = [Fpu::default().mxcsr; 2];
        // SAFETY: the instructions stay inside the two arrays, and leave MXCSR at its default.
        // `fingerprint` has checked that the host has them.
        unsafe {
            asm!(
                "ldmxcsr [rsi]", $text, "stmxcsr [rsi + 4]", "ldmxcsr [rsi]",
                in("rdi") &mut vectors, in("rsi") &mut mxcsr, clobber_abi("C"), options(nostack),
            );
        }
        vectors[0].iter().chain(&mxcsr).for_each(|word| $hash.write(&word.to_le_bytes()));
    })*};
}

/// Runs each fused multiplication and addition on the three vectors.
macro_rules! probe_fused {
    ($hash:ident, $vectors:ident: $($mnemonic:literal)*) => {
        probe_vectors!($hash, $vectors: $(concat!(
            "vmovups ymm0, [rdi]; vmovups ymm1, [rdi + 32];",
            $mnemonic, " ymm0, ymm1, [rdi + 64]; vmovups [rdi], ymm0; vzeroupper"
        ))*)
    };
}

/// What replicas and replays on the translator must have in common. In model 1 it is
/// [`host_fingerprint`]. In model 2 it is the same on every processor that is known.
pub fn fingerprint(model: Model) -> u64 {
    on_guests_cores(probe_for(model.has_canonical_results()), model)
}

/// A hash of the host's behaviour that a guest can see when results are not canonical: undefined
/// flags and results, and the approximations of SSE and the x87.
pub fn host_fingerprint(model: Model) -> u64 {
    on_guests_cores(of_this_core, model)
}

fn probe_for(canonical: bool) -> fn(Model) -> u64 {
    if canonical { canonical_of_this_core } else { of_this_core }
}

fn on_guests_cores(probe: fn(Model) -> u64, model: Model) -> u64 {
    let on_big_cores = BigCores::find().and_then(|cores| cores.own_result(|| probe(model)));
    on_big_cores.unwrap_or_else(|| probe(model))
}

/// Keeps the calling thread on cores that have the fingerprint.
pub fn keep_thread_alike(model: Model, canonical: bool) {
    if let Some(cores) = BigCores::find()
        && cores.own_result(|| probe_for(canonical)(model)).is_some()
    {
        cores.pin_thread();
    }
}

/// Probes the few results that are copied although one maker's manual leaves them open, because
/// the processors agree: `AF` after logic, `ZF` after a bit test, a bit scan of zero, and the NaN
/// of a fused operation.
fn canonical_of_this_core(model: Model) -> u64 {
    let mut hash = XxHash3_64::new();
    hash.write(&canonical::VERSION.to_le_bytes());
    for (a, b) in pairs() {
        for before in [0, flags::ARITHMETIC] {
            probe!(hash, a, b, before:
                "and rax, rcx" "or eax, ecx" "xor al, cl" "test rax, rcx" "and ax, 0x7f"
                "bt rax, rcx; setz dl; cmp eax, eax" "btc eax, ecx; setz dl; cmp eax, eax"
                "bsf rax, rcx; cmp eax, eax" "bsr eax, ecx; add eax, 0" "bsr ax, cx; cmp eax, eax"
            );
        }
    }
    if model.has_avx() && super::missing_extension(model).is_none() {
        for vectors in vectors_of_nans().step_by(7) {
            probe_fused!(hash, vectors:
                "vfmadd132ps" "vfmadd213ps" "vfmadd231ps" "vfnmsub132pd" "vfmsub213pd"
            );
        }
    }
    hash.finish()
}

fn of_this_core(model: Model) -> u64 {
    let mut hash = XxHash3_64::new();
    probe_model_1(&mut hash);
    if model.level >= CpuLevel::V2 {
        probe_v2(&mut hash);
    }
    if model.level >= CpuLevel::V3 && super::missing_extension(model).is_none() {
        probe_v3(&mut hash);
    }
    hash.finish()
}

fn pairs() -> impl Iterator<Item = (u64, u64)> {
    SAMPLES.into_iter().flat_map(|a| SAMPLES.map(|b| (a, b)))
}

/// Recordings and older builds hold this hash, so these probes never change.
fn probe_model_1(hash: &mut XxHash3_64) {
    for (a, b) in pairs() {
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
}

/// Three vectors with different quiet and signalling NaNs, as floats and as doubles, in each
/// choice of places. The other places hold numbers.
fn vectors_of_nans() -> impl Iterator<Item = [[u32; 8]; 3]> {
    (0..1 << 12).map(|places: u32| {
        [0, 1, 2].map(|vector| {
            std::array::from_fn(|lane| {
                let (place, payload) = (vector * 4 + lane as u32 % 4, vector * 8 + lane as u32);
                let nan = [0x7ff8_0001, 0xfff0_0001, 0x7f80_0001][place as usize % 3];
                payload + if places >> place & 1 != 0 { nan } else { 0x3fc0_1234 }
            })
        })
    })
}

fn probe_v2(hash: &mut XxHash3_64) {
    for (a, b) in pairs() {
        // FSCALE moves the exponents so far apart that one step leaves a partial remainder.
        probe_x87!(hash, a, b:
            "fsincos" "fsincos; fstp st(0)" "fprem1"
            "fild dword ptr [rdi + 16]; fxch; fscale; fstp st(1); fprem"
            "fild dword ptr [rdi + 16]; fxch; fscale; fstp st(1); fprem1"
        );
    }
    for vectors in vectors_of_nans().take(1 << 8) {
        probe_vectors!(hash, vectors:
            "movups xmm0, [rdi]; movups xmm1, [rdi + 32]; dpps xmm0, xmm1, 0xff; movups [rdi], xmm0"
            "movups xmm0, [rdi]; movups xmm1, [rdi + 32]; dppd xmm0, xmm1, 0x33; movups [rdi], xmm0"
        );
    }
}

fn probe_v3(hash: &mut XxHash3_64) {
    for (a, b) in pairs() {
        for before in [0, flags::ARITHMETIC] {
            probe!(hash, a, b, before:
                "andn rax, rcx, rdx" "andn eax, ecx, edx" "bextr rax, rdx, rcx" "bextr eax, edx, ecx"
                "blsi rax, rcx" "blsmsk rax, rcx" "blsr rax, rcx" "blsi eax, ecx" "blsmsk eax, ecx"
                "blsr eax, ecx" "bzhi rax, rdx, rcx" "bzhi eax, edx, ecx" "tzcnt rax, rcx"
                "lzcnt eax, ecx"
            );
        }
        let words = [a, b, a ^ b, a.rotate_left(20)].map(|word| [word as u32, (word >> 32) as u32]);
        let vectors = [std::array::from_fn(|lane| words.as_flattened()[lane]); 3];
        probe_vectors!(hash, vectors:
            "vrcpps ymm0, [rdi]; vmovups [rdi], ymm0; vzeroupper"
            "vrsqrtps ymm0, [rdi]; vmovups [rdi], ymm0; vzeroupper"
        );
    }
    for vectors in vectors_of_nans().step_by(7) {
        probe_vectors!(hash, vectors:
            "vmovups ymm0, [rdi]; vdpps ymm0, ymm0, [rdi + 32], 0xff; vmovups [rdi], ymm0; vzeroupper"
        );
        probe_fused!(hash, vectors:
            "vfmadd132ps" "vfmadd213ps" "vfmadd231ps" "vfnmsub132pd" "vfmsub213pd" "vfmaddsub231pd"
        );
    }
    // Infinity times zero plus a quiet NaN may give that NaN or the default one.
    let vectors = [[0x7f80_0000; 8], [0; 8], [0x7fc0_1234; 8]];
    probe_fused!(hash, vectors: "vfmadd213ps");
}
