//! Pins what machine model 1 promises of the translator. These values never change.

use epoch::{Engine, Model};
use fastrand::Rng;
use iced_x86::{CpuidFeature, EncodingKind};
use understudy_translator::fingerprint;

use crate::board::*;
use crate::instructions::random_instruction;

#[test]
fn instructions_of_later_models_are_invalid() {
    use CpuidFeature::*;
    let (mut random, mut board) = (Rng::with_seed(1), Board::new(tunings()[0]));
    let mut tried = std::collections::HashSet::new();
    let random_ones =
        (0..60_000).map(|_| random_instruction(&mut random, Model::at(epoch::CpuLevel::V3)));
    let later = random_ones.filter(|(instruction, _)| {
        let is_later =
            |feature| matches!(feature, &(AES | PCLMULQDQ | MOVBE | XSAVE | RDTSCP | SEP));
        (instruction.encoding() == EncodingKind::VEX
            || instruction.cpuid_features().iter().any(is_later))
            && tried.insert(instruction.code())
    });
    let rare = [code!("rdtscp"), code!("xgetbv"), code!("xsetbv"), code!("vldmxcsr [rsp]")];
    for bytes in later.map(|(_, bytes)| bytes).chain(rare.map(<[u8]>::to_vec)) {
        board.write(CODE, &bytes);
        board.engine.load(&kernel_state()).unwrap();
        let caught = board.run_to_exception();
        assert_eq!((caught.vector, caught.rip), (6, CODE), "{bytes:x?}");
    }
    assert!(tried.len() > 700, "only {} forms were tried", tried.len());
}

#[test]
fn controls_and_registers_of_later_models_are_refused() {
    for code in [
        code!("mov rax, cr4" "bts eax, 18" "mov cr4, rax"),
        code!("mov ecx, 0xfe" "rdmsr"),
        code!("mov ecx, 0x2ff" "wrmsr"),
        code!("mov ecx, 0xc0000103" "rdmsr"),
        code!("mov ecx, 0xc0000103" "wrmsr"),
    ] {
        assert_eq!(Board::with(code, &kernel_state()).run_to_exception().vector, 13, "{code:x?}");
    }
}

#[test]
fn the_digest_is_of_the_general_registers_rip_and_rflags() {
    let mut state = kernel_state();
    state.gprs = std::array::from_fn(|number| 0x0101_0101_0101_0101 * number as u64);
    let words = state.gprs.into_iter().chain([state.rip, state.rflags]);
    let expected =
        twox_hash::XxHash3_64::oneshot(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>());
    assert_eq!(Board::with(&[], &state).engine.digest().unwrap(), expected);
}

#[test]
fn the_fingerprint_is_that_of_the_first_release() {
    /// The signature of AMD's first EPYC, and the fingerprint that the release computes on it.
    const KNOWN: (u32, u64) = (0x0080_0f12, 0x5b06_cd2c_d79c_760c);
    if std::arch::x86_64::__cpuid(1).eax != KNOWN.0 {
        return eprintln!("SKIPPED: the release's fingerprint is known only for another processor");
    }
    assert_eq!(fingerprint(Model::default()), KNOWN.1);
}
