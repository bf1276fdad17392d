//! Decides, by testing the host, how the engine will end its epochs.

use epoch::model::DEFAULT_TSC_KHZ;
use proto::spec::Unit;

use crate::selftest::{self, Findings};
use crate::vcpu::Vcpu;
use crate::{Result, failed, host, tsc};

/// Added to twice the worst skid that the self-test saw.
const SPARE_MARGIN: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Single steps: exact and slow, on any KVM.
    Step,
    /// A performance counter's overflow, then the translator for the last stretch.
    Pmu,
    /// No counting, for checkpoint mode: a run ends after about a millisecond.
    None,
}

/// A way to run that this host has been found capable of.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) method: Method,
    tsc_khz: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Method {
    Step,
    Pmu { findings: Findings, margin: u64 },
    Slice,
}

/// Tests the host for `counter`. An error names the cause, the cure and the translator.
pub fn plan(counter: Counter) -> Result<Plan> {
    let kvm = host::open_kvm()?;
    let host_khz = || {
        let vm = host::create_vm(&kvm)?;
        tsc::host_khz(&mut Vcpu::new(vm.create_vcpu(0).map_err(failed("KVM_CREATE_VCPU"))?)?)
    };
    Ok(match counter {
        Counter::Step => Plan { method: Method::Step, tsc_khz: DEFAULT_TSC_KHZ },
        Counter::None => Plan { method: Method::Slice, tsc_khz: host_khz()? },
        Counter::Pmu => {
            let findings = selftest::run()?;
            let tsc_khz = if findings.freezes_tsc { DEFAULT_TSC_KHZ } else { host_khz()? };
            let margin = 2 * findings.skid + SPARE_MARGIN;
            Plan { method: Method::Pmu { findings, margin }, tsc_khz }
        }
    })
}

impl Plan {
    pub fn counter(&self) -> Counter {
        match self.method {
            Method::Step => Counter::Step,
            Method::Pmu { .. } => Counter::Pmu,
            Method::Slice => Counter::None,
        }
    }

    pub fn unit(&self) -> Unit {
        match self.method {
            Method::Step => Unit::Instructions,
            Method::Pmu { findings, .. } => findings.event.unit(),
            Method::Slice => Unit::Uncounted,
        }
    }

    /// The TSC rate to give a new machine.
    pub fn tsc_khz(&self) -> u32 {
        self.tsc_khz
    }

    /// Whether every replica reads the same values from the TSC.
    pub fn freezes_tsc(&self) -> bool {
        match self.method {
            Method::Step => true,
            Method::Pmu { findings, .. } => findings.freezes_tsc,
            Method::Slice => false,
        }
    }

    /// How far before an epoch's end the PMU is set to overflow. KVM runs only what comes before.
    pub fn margin(&self) -> Option<u64> {
        match self.method {
            Method::Pmu { margin, .. } => Some(margin),
            Method::Step | Method::Slice => None,
        }
    }

    /// The same plan with another margin, for tests of what an overshoot does.
    pub fn with_margin(mut self, new: u64) -> Self {
        if let Method::Pmu { margin, .. } = &mut self.method {
            *margin = new;
        }
        self
    }

    /// One line for the user.
    pub fn describe(&self) -> String {
        match self.method {
            Method::Step => "KVM, counting instructions by single steps".into(),
            Method::Slice => "KVM, in time slices of a millisecond".into(),
            Method::Pmu { findings: Findings { event, skid, freezes_tsc }, margin } => format!(
                "KVM, counting {} with the PMU (skid {skid}, margin {margin}, TSC {})",
                event.unit().name(),
                if freezes_tsc { "frozen" } else { "running" },
            ),
        }
    }
}
