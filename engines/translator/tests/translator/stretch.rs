//! Stretches, as the KVM engine asks for them.

use epoch::cpu::{RAX, RBX};
use epoch::{Engine, Exit, Model};
use iced_x86::Mnemonic;
use proto::spec::Unit;
use understudy_translator::{Stretch, StretchEnd, Translator};

use crate::board::*;

const SPENT: StretchEnd = StretchEnd::Exit(Exit::BudgetSpent);

fn lent(code: &[u8], unit: Unit) -> Board {
    let mut board = Board::with(code, &kernel_state());
    let leave = |instruction: &iced_x86::Instruction| instruction.mnemonic() == Mnemonic::Popcnt;
    board.engine =
        Translator::for_stretches(board.ram.clone(), Model::default(), unit, leave).unwrap();
    board.engine.load(&kernel_state()).unwrap();
    board
}

fn run(board: &mut Board, budget: u64) -> (u64, StretchEnd) {
    let Stretch { executed, end } = board.engine.run_stretch(budget, &mut board.devices).unwrap();
    (executed, end)
}

#[test]
fn a_stretch_stops_in_front_of_what_it_leaves_and_of_faults() {
    let mut board = lent(code!("nop" "sti" "popcnt eax, eax"), Unit::Instructions);
    assert_eq!(run(&mut board, 2), (2, SPENT));
    assert_eq!(run(&mut board, 9), (0, StretchEnd::Left));
    assert!(board.state().interrupt_shadow);

    let mut board = lent(code!("sti" "mov al, [0x40000000]"), Unit::Instructions);
    assert_eq!(run(&mut board, 9), (1, StretchEnd::Fault { vector: 14 }));
    let state = board.state();
    assert_eq!((state.rip, state.cr2, state.interrupt_shadow), (CODE + 1, 0, true));
}

#[test]
fn a_stretch_of_branches_ends_right_after_the_last() {
    let code = code!("2: inc eax" "jz 2b" "inc ebx" "jmp 3f" "3: loop 2b");
    let mut board = lent(code, Unit::ConditionalBranches);
    let mut total = 0;
    for budget in 1..40 {
        assert_eq!(run(&mut board, budget), (budget, SPENT));
        total += budget;
        let state = board.state();
        assert_eq!(
            (state.gprs[RAX], state.gprs[RBX], state.rip),
            (total.div_ceil(2), total / 2, CODE + total % 2 * 4)
        );
    }

    let mut board = lent(code!("jz 2f" "2: jmp 2b"), Unit::ConditionalBranches);
    assert_eq!(run(&mut board, 5), (1, SPENT));
}

#[test]
fn a_stretch_sees_what_changed_behind_its_back() {
    let mut board = lent(code!("2: mov eax, 1" "mov rbx, [0x20000]" "jmp 2b"), Unit::Instructions);
    board.write_words(DATA + PAGE, &[5]);
    run(&mut board, 30);
    let compiled = board.counter("compiled_regions");
    // SAFETY: each offset is in RAM, and the guest is not running.
    let poke = |board: &Board, offset: u64, value| unsafe {
        *board.ram.host_base().add(offset as usize) = value
    };
    poke(&board, CODE + 0x800, 1);
    run(&mut board, 30);
    assert_eq!(board.counter("compiled_regions"), compiled, "the code itself is as it was");

    poke(&board, CODE + 1, 2);
    poke(&board, TABLE + DATA / PAGE * 8 + 1, 0x10);
    run(&mut board, 30);
    assert_eq!((board.state().gprs[RAX], board.state().gprs[RBX]), (2, 5));
}
