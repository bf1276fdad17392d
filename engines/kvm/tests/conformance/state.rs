//! Saving, loading, and the record of changed pages.

use epoch::cpu::{RAX, RBX};
use epoch::ram::PAGE_BYTES;
use epoch::{CpuState, EngineError, Exit};

use crate::rig::*;

const CR4_OSFXSR: u64 = 1 << 9;

#[test]
fn a_state_comes_back_as_it_was_loaded() {
    for kind in engines(&ALL) {
        let mut rig = Rig::new(kind, guest!["hlt"]);
        let mut random = fastrand::Rng::with_seed(1);
        let mut state = rig.state();
        let msrs = &mut state.msrs;
        let addresses = [
            &mut msrs.lstar,
            &mut msrs.cstar,
            &mut msrs.kernel_gs_base,
            &mut state.fs.base,
            &mut state.gs.base,
            &mut state.cr2,
        ];
        for address in addresses.into_iter().chain(&mut state.dr) {
            *address = random.u64(..1 << 46);
        }
        state.gprs = std::array::from_fn(|_| random.u64(..));
        random.fill(state.fpu.xmm.as_flattened_mut());
        random.fill(state.fpu.st.as_flattened_mut());
        (state.fpu.fcw, state.fpu.ftw, state.fpu.mxcsr) = (0x27f, 0xff, 0x7f81);
        (state.msrs.star, state.msrs.fmask) = (0x23_0010 << 32, 0x4700);
        (state.cr4, state.cr8, state.rflags) = (state.cr4 | CR4_OSFXSR, 3, 0xcd7);
        state.interrupt_shadow = true;
        rig.engine.load(&state).unwrap();
        assert_eq!(rig.state(), state, "{kind:?}");

        rig.finish();
        let expected = CpuState { rip: CODE + 1, halted: true, interrupt_shadow: false, ..state };
        assert_eq!(rig.state(), expected, "{kind:?}");
    }
}

#[test]
fn a_copy_made_at_any_boundary_goes_on_alike() {
    for kind in engines(&COUNTING) {
        let (mut original, mut copy) = (workout(kind, 2), workout(kind, 0));
        loop {
            let mut page = [0; PAGE_BYTES];
            original.engine.sync_dirty().unwrap();
            for number in original.ram.take_dirty().iter() {
                original.ram.read_page(number, &mut page);
                copy.ram.write_page(number, &page);
            }
            copy.engine.load(&original.state()).unwrap();
            copy.bus = original.bus.clone();

            let stop = original.run(1);
            assert_eq!(copy.run(1), stop, "{kind:?}");
            assert_eq!(copy.state(), original.state(), "{kind:?}");
            assert_eq!(copy.engine.digest().unwrap(), original.engine.digest().unwrap());
            assert_eq!(copy.bus, original.bus, "{kind:?}");
            if stop.exit == Exit::Halted && original.bus.pending.is_empty() {
                break;
            }
        }
        assert_eq!(copy.memory(), original.memory(), "{kind:?}");
    }
}

#[test]
fn the_digest_covers_every_general_register() {
    for kind in engines(&ALL) {
        let mut rig = Rig::new(kind, guest!["hlt"]);
        let mut digests = vec![rig.engine.digest().unwrap()];
        for number in 0..18 {
            rig.edit(|state| match number {
                16 => state.rip ^= 1,
                17 => state.rflags ^= 1,
                _ => state.gprs[number] ^= 1 << 40,
            });
            let digest = rig.engine.digest().unwrap();
            assert!(!digests.contains(&digest), "{kind:?}, register {number}");
            digests.push(digest);
        }
    }
}

#[test]
fn a_load_forgets_old_code_and_old_mappings() {
    for kind in engines(&ALL) {
        let mut rig = Rig::new(kind, guest!["mov rax, [0x240000]", "mov ebx, 1", "hlt"]);
        let start = rig.state();
        rig.finish();
        assert_eq!(rig.bus.log.len(), 1);

        rig.write(DATA, &[77]);
        rig.write(PAGE_TABLES + 0x2008, &0xe3_u64.to_le_bytes());
        rig.write(CODE, guest!["mov rax, [0x240000]", "mov ebx, 2", "hlt"]);
        rig.engine.load(&start).unwrap();
        rig.finish();
        assert_eq!((rig.gpr(RAX), rig.gpr(RBX)), (77, 2), "{kind:?}");
    }
}

#[test]
fn each_written_page_is_dirty_each_time() {
    let code = guest!["2: inc qword ptr [0x41000]", "inc qword ptr [0x44ffc]", "hlt", "jmp 2b"];
    for kind in engines(&ALL) {
        let mut rig = Rig::new(kind, code);
        for length in [1, 1 << 20, 1 << 20, 1] {
            rig.engine.sync_dirty().unwrap();
            rig.ram.take_dirty();
            rig.edit(|state| state.halted = false);
            rig.run_epochs(|| length);
            rig.engine.sync_dirty().unwrap();
            let data: Vec<_> = rig.ram.take_dirty().iter().filter(|&page| page >= 0x40).collect();
            assert_eq!(data, [0x41, 0x44, 0x45], "{kind:?}");
        }
    }
}

#[test]
fn an_invalid_state_is_refused_and_changes_nothing() {
    let damages: [fn(&mut CpuState); 7] = [
        |state| state.cr0 &= !1,
        |state| state.cr4 |= 1 << 40,
        |state| state.msrs.efer = 0,
        |state| state.rflags |= 1 << 40,
        |state| state.fpu.mxcsr |= 1 << 30,
        |state| state.gs.base = 1 << 60,
        |state| state.msrs.lstar = 1 << 60,
    ];
    for kind in engines(&ALL) {
        let mut rig = Rig::new(kind, guest!["inc rax", "hlt"]);
        let good = rig.state();
        for (number, damage) in damages.iter().enumerate() {
            let mut bad = good.clone();
            bad.gprs[RAX] = 9;
            damage(&mut bad);
            let result = rig.engine.load(&bad);
            let refused = matches!(result, Err(EngineError::InvalidState(_)));
            assert!(refused, "{kind:?}, damage {number}: {result:?}");
            assert_eq!(rig.state(), good, "{kind:?}, damage {number}");
        }
        rig.finish();
        assert_eq!(rig.gpr(RAX), 1, "{kind:?}");
    }
}
