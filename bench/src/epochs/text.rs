//! The findings as tables and sentences.

use super::model::{NEGLIGIBLE, Terms};
use super::results::{Findings, Row};
use crate::rig::Conditions;
use crate::settings::{Workload, distinct};
use crate::stats::geometric_mean;
use crate::table::{MIB, Table, count, number, optional, percent};

const LEGEND: &str = "\
np is time over the same work's time directly on the host. np_replication is time over the same
engine's time unprotected, at its best epoch length. Spread is the distance between the quartiles
over the median. Model and Paper are values of np. Two at once is the np_replication of two
independent unprotected machines, which only compete for this host.";

pub fn describe(findings: &Findings, conditions: &Conditions) -> Vec<String> {
    let mut sections = vec![LEGEND.into(), ratios(findings).to_string()];
    sections.extend(means(findings));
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

/// Over Linux's CPU-bound programs, where there are several.
fn means(findings: &Findings) -> Option<String> {
    let counts = |row: &&Row| matches!(row.workload, Workload::Linux(one) if one.is_cpu_bound());
    let rows: Vec<_> = findings.rows.iter().filter(counts).collect();
    let names = distinct(rows.iter().map(|row| row.workload.name()));
    let cell = |row: &&Row| (row.protection(), row.epoch);
    let lines = distinct(rows.iter().map(cell)).into_iter().map(|(protection, epoch)| {
        let mean = |of: fn(&&Row) -> f64| {
            let rows = rows.iter().filter(|row| cell(row) == (protection, epoch));
            ratio(geometric_mean(&rows.map(of).collect::<Vec<_>>()))
        };
        format!(
            "Geometric mean of {}, {protection} at {}: np {}, np_replication {}.\n",
            names.join(", "),
            count(epoch),
            mean(|row| row.np),
            mean(|row| row.np_replication),
        )
    });
    (names.len() > 1).then(|| lines.collect())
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
