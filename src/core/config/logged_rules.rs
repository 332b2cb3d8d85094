//! The part of a configuration that the audit log keeps, so that the log alone says which rules were in force.

use serde_json::{Map, Value};

use super::Config;

/// Experiments and backends' settings have lines of their own.
const TABLES: [&str; 3] = ["models", "keys", "mirrors"];
const SETTINGS: [&str; 5] = ["strict", "anonymous", "pass_paths", "pass_headers", "pass_fields"];
/// A part is closed at this size, and no entry may be larger. So a line stays below the 1 MiB that readers take.
const PART_BYTES: usize = 256 << 10;

impl Config {
    /// Returns the rules as the file has them, without keys' secrets, in parts that each fit a line.
    pub fn rules_for_log(&self) -> Vec<Map<String, Value>> {
        let setting = |name: &str| Some((name.to_owned(), to_json(self.source.get(name)?)));
        let mut part = Map::from_iter(SETTINGS.into_iter().filter_map(setting));
        let mut parts = Vec::new();
        let mut bytes = 0;
        for table in TABLES {
            for (name, entry) in self.source.get(table).and_then(toml::Value::as_table).into_iter().flatten()
            {
                let mut entry = to_json(entry);
                if let Some(members) = entry.as_object_mut() {
                    members.retain(|member, _| member != "secrets");
                }
                let size = entry.to_string().len();
                if size > PART_BYTES {
                    entry = "(too large for the log)".into();
                }
                part.entry(table).or_insert(Value::Null)[name] = entry;
                bytes += name.len() + size;
                if bytes > PART_BYTES {
                    parts.push(std::mem::take(&mut part));
                    bytes = 0;
                }
            }
        }
        parts.extend((!part.is_empty()).then_some(part));
        parts
    }
}

fn to_json(value: &toml::Value) -> Value {
    match value {
        toml::Value::Table(table) => {
            table.iter().map(|(name, value)| (name.clone(), to_json(value))).collect()
        }
        toml::Value::Array(values) => values.iter().map(to_json).collect(),
        // serde would write a date as a table with a private key.
        toml::Value::Datetime(time) => time.to_string().into(),
        scalar => serde_json::to_value(scalar).unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::core::config::tests::parse;

    #[test]
    fn rules_are_kept_and_secrets_and_their_hashes_are_not() {
        let text = format!(
            "strict = true\nadmin_token = 'env:TOKEN'\nmodels.m.force.top_k = 20\n\
             keys.k = {{ secrets = ['sha256:{}'], expires = 2030-01-01, force.temperature = 0.5 }}",
            "ab".repeat(32)
        );
        let logged = json!([{"strict": true, "models": {"m": {"force": {"top_k": 20}}},
            "keys": {"k": {"expires": "2030-01-01", "force": {"temperature": 0.5}}}}]);
        assert_eq!(json!(parse(&text).unwrap().rules_for_log()), logged);
        assert!(parse("pools.p.backends = ['a:1']").unwrap().rules_for_log().is_empty());
    }

    #[test]
    fn many_rules_come_in_parts_that_a_reader_takes() {
        let stop = "x".repeat(2000);
        let text = String::from_iter((0..600).map(|nth| format!("models.m{nth}.force.stop = ['{stop}']\n")));
        let parts = parse(&text).unwrap().rules_for_log();
        assert!(parts.iter().all(|part| json!(part).to_string().len() < 1 << 20));
        assert_eq!(parts.iter().map(|part| part["models"].as_object().unwrap().len()).sum::<usize>(), 600);
    }
}
