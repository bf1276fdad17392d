//! The findings as tables and sentences.

use super::model::{NEGLIGIBLE, Terms};
use super::results::{Findings, Overhead, Row};
use crate::rig::Conditions;
use crate::settings::Workload;
use crate::table::{MIB, Table, count, number, optional, percent};

const LEGEND: &str = "\
np is time over the same work's time directly on the host. np_replication is time over the same
engine's time unprotected, at its best epoch length. Spread is the distance between the quartiles
over the median. Model and Paper are values of np. Two at once is the np_replication of two
independent unprotected machines, which only compete for this host.";

pub fn describe(findings: &Findings, conditions: &Conditions) -> Vec<String> {
    let mut sections = vec![LEGEND.into()];
    if findings.rows.iter().all(|row| matches!(row.workload, Workload::Linux(_))) {
        sections.extend(programs(findings));
    } else {
        sections.push(ratios(findings).to_string());
    }
    sections.extend(over_side_by_side(findings));
    sections.extend([costs(findings).to_string(), baselines(findings).to_string()]);
    sections.extend(models(findings));
    sections.extend(findings.recommendations.iter().map(|advice| {
        let wait =
            advice.epoch_us.map(|us| format!("; an interrupt waits up to {} µs", number(us)));
        format!(
            "Recommended epoch, {}: {} {} (boundaries take under {}%{}).",
            advice.protection,
            count(advice.epoch),
            conditions.unit,
            NEGLIGIBLE * 100.0,
            wait.unwrap_or_default(),
        )
    }));
    sections
}

/// A line for each row, which begins by naming it.
fn by_row<const N: usize>(
    findings: &Findings,
    heading: [&str; N],
    cells: fn(&Row) -> [String; N],
) -> Table {
    let mut table = Table::new(2, ["Workload", "Protocol", "Epoch"].into_iter().chain(heading));
    for row in &findings.rows {
        let name = [row.workload.to_string(), row.protection().to_string(), count(row.epoch)];
        table.row(name.into_iter().chain(cells(row)));
    }
    table
}

fn ratio(value: f64) -> String {
    format!("{value:.2}")
}

fn ratios(findings: &Findings) -> Table {
    by_row(findings, ["np", "np_replication", "Spread", "Model", "Paper"], |row| {
        [
            ratio(row.np),
            ratio(row.np_replication),
            percent(row.spread),
            optional(row.np_predicted, ratio),
            optional(row.np_paper, ratio),
        ]
    })
}

fn over_side_by_side(findings: &Findings) -> Option<String> {
    let mut table = Table::new(2, ["Workload", "Protocol", "Epoch", "Over two at once"]);
    for Overhead { workload, protection, epoch, ratio } in &findings.over_side_by_side {
        table.row([workload.to_string(), protection.to_string(), count(*epoch), ratio.to_string()]);
    }
    let legend =
        "What replication adds, with the 95% range of that median from six repetitions on:";
    (!findings.over_side_by_side.is_empty()).then(|| format!("{legend}\n\n{table}"))
}

fn costs(findings: &Findings) -> Table {
    let heading =
        ["Log, Mbit/s", "Interrupt, µs", "Output, µs", "Disk, µs", "Backup CPU", "Monitor, MiB"];
    by_row(findings, heading, |row| {
        [
            number(row.log_mbit_per_second),
            optional(row.interrupt_delay_us, number),
            optional(row.output_delay_us, number),
            optional(row.disk_request_us, number),
            percent(row.backup_cpu),
            number(row.monitor_bytes as f64 / MIB),
        ]
    })
}

/// A table of Linux programs for each setting, with their means.
fn programs(findings: &Findings) -> impl Iterator<Item = String> {
    findings.settings().into_iter().map(|(protection, epoch)| {
        let heading = ["Workload", "Unprotected np", "np", "np_replication", "Spread"];
        let mut table = Table::new(1, heading);
        let mut line = |name, np, replication: f64, spread| {
            table.row([name, ratio(np / replication), ratio(np), ratio(replication), spread]);
        };
        for row in &findings.rows {
            if (row.protection(), row.epoch) == (protection, epoch) {
                line(row.workload.to_string(), row.np, row.np_replication, percent(row.spread));
            }
        }
        let mut keys = String::new();
        for mean in &findings.means {
            if (mean.protection, mean.epoch) == (protection, epoch) {
                line(format!("Mean of {}", mean.of), mean.np, mean.np_replication, "-".into());
                let names: Vec<_> = mean.workloads.iter().map(|of| of.name()).collect();
                keys += &format!("\nGeometric mean of {}: {}.", mean.of, names.join(", "));
            }
        }
        format!("Protocol {protection}, epoch {}:\n\n{table}{keys}", count(epoch))
    })
}

pub fn describe_own(findings: &Findings, conditions: &Conditions) -> Vec<String> {
    let base = &findings.baselines[0];
    let legend = format!(
        "Unprotected, the work takes {} s at an epoch of {} (spread {}). np is a pair's time over that.",
        number(base.unprotected_seconds),
        count(base.unprotected_epoch),
        percent(base.unprotected_spread),
    );
    let times = by_row(findings, ["Time, s", "np", "Spread"], |row| {
        [number(row.seconds), ratio(row.np), percent(row.spread)]
    });
    let mut sections = vec![legend, times.to_string(), costs(findings).to_string()];
    sections.extend(findings.recommendations.iter().map(|advice| {
        format!(
            "Recommended epoch, {}: {} {} (the shortest that is as fast as the best).",
            advice.protection,
            count(advice.epoch),
            conditions.unit,
        )
    }));
    sections
}

fn baselines(findings: &Findings) -> Table {
    let heading = [
        "Workload",
        "Host, µs a round",
        "Spread",
        "Unprotected, µs",
        "Spread",
        "At epoch",
        "np",
        "Two at once",
    ];
    let mut table = Table::new(1, heading);
    for base in &findings.baselines {
        let round = |seconds: f64| number(seconds * 1e6 / base.rounds as f64);
        table.row([
            base.workload.to_string(),
            round(base.host_seconds),
            percent(base.host_spread),
            round(base.unprotected_seconds),
            percent(base.unprotected_spread),
            count(base.unprotected_epoch),
            ratio(base.unprotected_seconds / base.host_seconds),
            base.side_by_side.map_or("-".into(), ratio),
        ]);
    }
    table
}

fn models(findings: &Findings) -> Option<String> {
    let mut table =
        Table::new(3, ["Workload", "Protocol", "Fitted np, in µs a round", "Boundary, µs"]);
    for fit in &findings.models {
        let (host, boundary) = (number(fit.model.host_us), number(fit.model.boundary_us));
        let boundaries = format!("{}/EL·{boundary}", number(fit.model.instructions));
        let formula = match fit.model.terms {
            Terms::Cpu { engine_us, other_us } => {
                format!(
                    "1 + ({} + {boundaries} + {}) / {host}",
                    number(engine_us),
                    number(other_us)
                )
            }
            Terms::Io { requests, cpu_us, transfer_us, delay_us, delay_slope_us } => {
                let [n, cpu, transfer, delay] =
                    [requests, cpu_us, transfer_us, delay_us].map(number);
                let delay = format!("{delay} + {}·EL/1M", number(delay_slope_us * MIB));
                format!("({n}·({cpu} + {transfer} + {delay}) + {boundaries}) / {host}")
            }
        };
        let formula = formula.replace("+ -", "- ");
        table.row([fit.workload.to_string(), fit.protection.to_string(), formula, boundary]);
    }
    (!findings.models.is_empty()).then(|| table.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measured_predicted_and_published_stand_side_by_side() {
        let text = describe(&Findings::example(), &Conditions::example()).join("\n");
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for expected in [
            "| cpu | revised | 4K | 3.00 | 1.50 | 0.0% | 3.00 | 3.21 |",
            "| 1 + (1.00 + 1024/EL·4.00 ",
            "Recommended epoch, revised: 128K instructions",
        ] {
            assert!(text.contains(expected), "{expected} is not in {text}");
        }
    }
}
