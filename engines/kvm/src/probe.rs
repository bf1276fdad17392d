//! What this host can do with KVM, and how to fix what it cannot, for `understudy doctor`.

use proto::spec::Unit;
use serde::Serialize;

use crate::plan::Method;
use crate::{Counter, host, plan, tsc};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// `/dev/kvm` opens, and has what the engine needs.
    pub available: bool,
    pub hardware: bool,
    /// What the PMU counts exactly, if anything.
    pub unit: Option<Unit>,
    pub skid: Option<u64>,
    pub margin: Option<u64>,
    pub tsc_scaling: bool,
    pub freezes_tsc: bool,
    pub perf_event_paranoid: Option<i32>,
    /// The same for a reader, one line each.
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub ok: bool,
    pub detail: String,
    /// Present unless `ok`.
    pub fix: Option<String>,
}

impl Check {
    fn passed(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, ok: true, detail: detail.into(), fix: None }
    }

    fn failed(name: &'static str, detail: impl Into<String>, fix: &str) -> Self {
        Self { name, ok: false, detail: detail.into(), fix: Some(fix.into()) }
    }

    /// Refusals read "cause; cure".
    fn refused(name: &'static str, error: &epoch::EngineError) -> Self {
        let text = error.to_string();
        let (cause, cure) = text.rsplit_once("; ").unwrap_or((&text, "use --engine translator"));
        Self::failed(name, cause, cure)
    }
}

pub fn probe() -> Report {
    let mut report =
        Report { perf_event_paranoid: host::perf_event_paranoid(), ..Report::default() };
    if let Err(error) = host::open_kvm() {
        report.checks.push(Check::refused("KVM", &error));
        return report;
    }
    report.available = true;
    report.hardware = host::is_hardware();
    report.tsc_scaling = tsc::can_scale();
    report.checks.push(Check::passed("KVM", "/dev/kvm is usable"));
    report.checks.push(if report.hardware {
        Check::passed("Virtualization", "in hardware")
    } else {
        Check::failed(
            "Virtualization",
            "a software back end, which runs only small ring-0 guests (--counter step)",
            "use a host with VT-x or AMD-V, or --engine translator",
        )
    });
    report.checks.push(permissions(report.perf_event_paranoid));
    probe_pmu(&mut report);
    let untested = report.unit.is_none();
    report.checks.push(match (report.tsc_scaling, report.freezes_tsc) {
        (true, true) => Check::passed("TSC scaling", "the guest's TSC can be frozen"),
        (true, false) if untested => Check::passed("TSC scaling", "present"),
        (scales, _) => Check::failed(
            "TSC scaling",
            format!(
                "{}, so a guest that reads the TSC diverges in lockstep",
                if scales { "the TSC did not stand still in the self-test" } else { "absent" }
            ),
            "use --mode checkpoint, or --engine translator",
        ),
    });
    report
}

fn permissions(paranoid: Option<i32>) -> Check {
    const NAME: &str = "Permissions";
    const CAP_SYS_ADMIN_OR_PERFMON: u64 = 1 << 21 | 1 << 38;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let capabilities = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = capabilities.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    match paranoid {
        None => {
            Check::failed(NAME, "the kernel has no perf events", "use one with CONFIG_PERF_EVENTS")
        }
        Some(level @ ..=1) => Check::passed(NAME, format!("perf_event_paranoid is {level}")),
        Some(_) if capabilities.unwrap_or(0) & CAP_SYS_ADMIN_OR_PERFMON != 0 => {
            Check::passed(NAME, "this process may use perf events")
        }
        Some(level) => Check::failed(
            NAME,
            format!("perf_event_paranoid is {level}"),
            "run `sysctl kernel.perf_event_paranoid=1`, or grant CAP_PERFMON",
        ),
    }
}

fn probe_pmu(report: &mut Report) {
    match plan(Counter::Pmu) {
        Err(error) => report.checks.push(Check::refused("PMU", &error)),
        Ok(plan) => {
            let Method::Pmu { findings, margin } = plan.method else { return };
            let (unit, skid) = (plan.unit().name(), findings.skid);
            report.unit = Some(plan.unit());
            (report.skid, report.margin) = (Some(skid), Some(margin));
            report.freezes_tsc = findings.freezes_tsc;
            report.checks.push(Check::passed("PMU", format!("counts {unit} exactly")));
            let detail = format!("up to {skid} {unit}, so the margin is {margin}");
            report.checks.push(Check::passed("Skid", detail));
        }
    }
}
