//! The guest's CPUID table: the model's, plus the defences against speculation that the host has.
//!
//! A guest is told only of *controls* that work here. It is never told that it is immune to
//! anything (`IA32_ARCH_CAPABILITIES`), since that may be false on the host that takes over.

use epoch::Model;
use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};

use crate::{Counter, Result, failed};

const FEATURE_LEAF: u32 = 7;
/// KVM would write the size of its own XSAVE area here. A missing leaf reads as zeros.
const XSAVE_LEAF: u32 = 0xd;
const HYPERVISOR_LEAF: u32 = 0x4000_0000;

const MD_CLEAR: u32 = 1 << 10;
const IBRS_IBPB: u32 = 1 << 26;
const STIBP: u32 = 1 << 27;
const SSBD: u32 = 1 << 31;
/// Those that come with an MSR.
const CONTROLS: u32 = IBRS_IBPB | STIBP | SSBD;

/// Bits of `EDX` in leaf 7.
#[derive(Clone, Copy, Debug)]
pub struct Mitigations(u32);

impl Mitigations {
    /// KVM intercepts `IA32_SPEC_CTRL` only until its first use, so a replica that has just joined
    /// would count it differently. A counted guest therefore goes without, and uses retpolines.
    pub fn of_host(kvm: &kvm_ioctls::Kvm, counter: Counter) -> Result<Self> {
        let supported = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .map_err(failed("KVM_GET_SUPPORTED_CPUID"))?;
        let mut entries = supported.as_slice().iter();
        let leaf = entries.find(|entry| (entry.function, entry.index) == (FEATURE_LEAF, 0));
        let wanted = if counter == Counter::None { MD_CLEAR | CONTROLS } else { MD_CLEAR };
        Ok(Self(leaf.map_or(0, |leaf| leaf.edx & wanted)))
    }

    pub fn controls(self) -> u32 {
        self.0 & CONTROLS
    }

    pub fn has_spec_ctrl(self) -> bool {
        self.controls() != 0
    }
}

pub fn table(model: Model, mitigations: Mitigations) -> CpuId {
    let entry = |function| {
        let [eax, ebx, ecx, mut edx] = model.cpuid(function, 0);
        let mut flags = 0;
        if function == FEATURE_LEAF {
            edx |= mitigations.0;
            flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
        }
        kvm_cpuid_entry2 { function, flags, eax, ebx, ecx, edx, ..Default::default() }
    };
    // An empty hypervisor leaf hides KVM's clock and its other paravirtual features.
    let leaves = Model::leaves().filter(|&leaf| leaf != XSAVE_LEAF).chain([HYPERVISOR_LEAF]);
    let entries: Vec<_> = leaves.map(entry).collect();
    CpuId::from_entries(&entries).expect("the model has fewer leaves than KVM's limit")
}
