//! Facts about this host: its KVM, its processor and its kinds of cores.

use std::arch::x86_64::__cpuid;
use std::fs;
use std::io::ErrorKind;

use epoch::EngineError;
use kvm_bindings::{KVM_CAP_SYNC_REGS, KVM_CAP_X86_MSR_FILTER, KVM_CAP_X86_USER_SPACE_MSR};

use crate::{Result, checked, failed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Intel,
    /// Or another maker of processors with SVM.
    Amd,
}

pub fn vendor() -> Vendor {
    if __cpuid(0).ebx == u32::from_le_bytes(*b"Genu") { Vendor::Intel } else { Vendor::Amd }
}

/// Opens `/dev/kvm`, and checks that it has what every counter needs.
pub fn open_kvm() -> Result<kvm_ioctls::Kvm> {
    let kvm = kvm_ioctls::Kvm::new().map_err(|error| {
        let error = std::io::Error::from(error);
        let cure = match error.kind() {
            ErrorKind::PermissionDenied => "join the group that owns it (usermod -aG kvm $USER)",
            _ => "enable virtualization in the firmware and load kvm_intel or kvm_amd",
        };
        unavailable(format!("cannot open /dev/kvm: {error}"), cure)
    })?;
    let needed = [KVM_CAP_SYNC_REGS, KVM_CAP_X86_USER_SPACE_MSR, KVM_CAP_X86_MSR_FILTER];
    if needed.iter().any(|&capability| kvm.check_extension_raw(capability.into()) <= 0) {
        return Err(unavailable("this KVM cannot filter MSRs", "run Linux 5.16 or later"));
    }
    Ok(kvm)
}

/// Any signal makes the kernel give up, such as the last alarm of this thread's previous engine.
pub fn create_vm(kvm: &kvm_ioctls::Kvm) -> Result<kvm_ioctls::VmFd> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => return result.map_err(failed("KVM_CREATE_VM")),
        }
    }
}

/// A refusal, with its own cure and the one that always works.
pub fn unavailable(cause: impl std::fmt::Display, cure: &str) -> EngineError {
    EngineError::Unavailable(format!("{cause}; {cure}, or use --engine translator"))
}

/// The parameter of KVM's hardware back end that turns nested paging on.
fn nested_paging_parameter() -> Option<String> {
    let path = match vendor() {
        Vendor::Intel => "/sys/module/kvm_intel/parameters/ept",
        Vendor::Amd => "/sys/module/kvm_amd/parameters/npt",
    };
    fs::read_to_string(path).ok()
}

/// Whether this user can run guests on VMX or SVM, and not on a software back end.
pub fn is_hardware() -> bool {
    nested_paging_parameter().is_some() && open_kvm().is_ok()
}

/// Without it KVM shadows the guest's page tables, and emulates writes to them as it sees fit.
pub fn has_nested_paging() -> bool {
    nested_paging_parameter().is_some_and(|value| matches!(value.trim(), "Y" | "1"))
}

pub fn perf_event_paranoid() -> Option<i32> {
    fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?.trim().parse().ok()
}

/// The performance cores of a hybrid processor. Its other cores have another, inexact PMU.
#[derive(Clone, Debug)]
pub struct BigCores {
    pub pmu_type: u32,
    cpus: Vec<usize>,
}

impl BigCores {
    pub fn find() -> Option<Self> {
        let read = |name| {
            fs::read_to_string(format!("/sys/bus/event_source/devices/cpu_core/{name}")).ok()
        };
        Some(Self {
            pmu_type: read("type")?.trim().parse().ok()?,
            cpus: parse_cpu_list(&read("cpus")?)?,
        })
    }

    /// Keeps the calling thread on those of the big cores that it may use.
    pub fn pin_thread(&self) -> Result<()> {
        // SAFETY: all zeros is the empty set.
        let [mut allowed, mut chosen]: [libc::cpu_set_t; 2] = unsafe { std::mem::zeroed() };
        let size = size_of_val(&allowed);
        // SAFETY: the set is ours, and has the size given.
        checked("sched_getaffinity", unsafe { libc::sched_getaffinity(0, size, &mut allowed) })?;
        for &cpu in &self.cpus {
            // SAFETY: `parse_cpu_list` keeps every number below the size of a set.
            unsafe {
                if libc::CPU_ISSET(cpu, &allowed) {
                    libc::CPU_SET(cpu, &mut chosen);
                }
            }
        }
        // SAFETY: the set is ours, and has the size given.
        if unsafe { libc::sched_setaffinity(0, size, &chosen) } < 0 {
            return Err(unavailable(
                "this process may run only on efficiency cores, whose counters are inexact",
                "allow it a performance core",
            ));
        }
        Ok(())
    }
}

/// Parses the kernel's `0-3,8` notation.
fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let last = last.parse::<usize>().ok()?.min(libc::CPU_SETSIZE as usize - 1);
        cpus.extend(first.parse::<usize>().ok()?..=last);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_have_ranges_and_single_numbers() {
        assert_eq!(parse_cpu_list("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        assert_eq!(parse_cpu_list("1022-4000"), Some(vec![1022, 1023]));
        assert_eq!(parse_cpu_list("\n"), None);
    }

    #[test]
    fn a_thread_with_no_big_core_is_refused() {
        let error = BigCores { pmu_type: 4, cpus: Vec::new() }.pin_thread().unwrap_err();
        assert!(error.to_string().contains("efficiency cores"), "{error}");
    }
}
