//! What a suite found, in every form that it can be printed in.

use std::fmt::Write;

use anyhow::Result;
use serde::Serialize;

use crate::rig::Conditions;

pub struct Report {
    pub text: String,
    pub json: String,
    /// The same rows as the JSON's `results`.
    pub csv: String,
    /// Only the epochs suite draws.
    pub svg: Option<String>,
}

#[derive(Serialize)]
struct Document<'a, R, M> {
    #[serde(flatten)]
    conditions: &'a Conditions,
    results: &'a [R],
    #[serde(flatten)]
    more: M,
}

/// The columns that every CSV row ends with, since its figures mean nothing without them.
#[derive(Serialize)]
struct Label<'a> {
    engine: &'a str,
    unit: &'a str,
    emulated: bool,
}

impl Report {
    /// `results` are flat structures. The keys of `more` are added to the JSON.
    pub(crate) fn new(
        conditions: &Conditions,
        sections: &[String],
        results: &[impl Serialize],
        more: impl Serialize,
    ) -> Result<Self> {
        let mut text = format!("{conditions}\n");
        for section in sections {
            write!(text, "\n{}\n", section.trim_end())?;
        }
        let json = serde_json::to_string_pretty(&Document { conditions, results, more })? + "\n";
        let mut csv = csv::Writer::from_writer(Vec::new());
        let Conditions { engine, unit, emulated, .. } = conditions;
        for result in results {
            csv.serialize((result, Label { engine, unit, emulated: *emulated }))?;
        }
        Ok(Self { text, json, csv: String::from_utf8(csv.into_inner()?)?, svg: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize)]
    struct Row {
        name: &'static str,
        value: Option<f64>,
    }

    fn report(conditions: &Conditions) -> Report {
        let rows = [Row { name: "a,b", value: Some(1.5) }, Row { name: "c", value: None }];
        Report::new(conditions, &["body\n".into()], &rows, serde_json::json!({"more": 1})).unwrap()
    }

    #[test]
    fn every_form_has_the_rows() {
        let report = report(&Conditions::example());
        assert_eq!(
            report.csv,
            "name,value,engine,unit,emulated\n\"a,b\",1.5,translator,instructions,false\n\
             c,,translator,instructions,false\n"
        );
        let json: serde_json::Value = serde_json::from_str(&report.json).unwrap();
        assert_eq!((&json["results"][0]["value"], &json["more"]), (&1.5.into(), &1.into()));
        assert!(report.text.ends_with("\n\nbody\n") && !report.text.contains("emulated"));
    }

    #[test]
    fn every_form_says_that_times_are_emulated_and_names_the_unit() {
        let unit = "conditional branches".into();
        let report = report(&Conditions { emulated: true, unit, ..Conditions::example() });
        assert!(report.text.contains("emulated") && report.text.contains("conditional branches"));
        assert!(report.json.contains("\"emulated\": true"));
        assert!(report.csv.ends_with("conditional branches,true\n"));
    }
}
