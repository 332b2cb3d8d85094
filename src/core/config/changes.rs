//! Lists what a reload changed, key by key. The file holds no secret itself, so all values but hashes are shown.

use std::collections::BTreeSet;

use toml::{Table, Value};

use super::{Config, Jwks, SecretHash};

const MAX_CHANGES: usize = 100;
const MAX_VALUE_BYTES: usize = 200;

impl Config {
    /// Returns one line for each change, such as `models.qwen3.force.top_k: 20 -> 40`.
    pub fn changes_since(&self, old: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        diff_tables("", &old.source, &self.source, &mut changes);
        for (name, pool) in &self.pools {
            let Some(old) = old.pools.get(name) else { continue };
            if old.declared != pool.declared {
                changes.push(format!("pools.{name}.generation_config: other defaults"));
            }
            if let Some((before, after)) = old.expected_weights.as_ref().zip(pool.expected_weights.as_ref())
                && before != after
            {
                changes.push(format!("pools.{name}.expect.weights: {} -> {}", before.id(), after.id()));
            }
            if let Some(before) = &old.authorization
                && let Some(after) = &pool.authorization
                && before != after
            {
                changes.push(format!("pools.{name}.api_key: another secret"));
            }
        }
        for (name, key) in &self.keys {
            if old.keys.get(name).is_some_and(|old| old.secrets != key.secrets) {
                changes.push(format!("keys.{name}.secrets: other secrets"));
            }
        }
        if let Some((new, old)) = self.jwt.as_ref().zip(old.jwt.as_ref())
            && matches!((&new.jwks, &old.jwks), (Jwks::File(new), Jwks::File(old)) if new != old)
        {
            changes.push("jwt.jwks: other keys".into());
        }
        if self.tls.chain != old.tls.chain {
            changes.push("tls.certificate: another certificate".into());
        }
        if self.admin_token.zip(old.admin_token).is_some_and(|(new, old)| new != old) {
            changes.push("admin_token: another secret".into());
        }
        if changes.len() > MAX_CHANGES {
            let more = format!("and {} more", changes.len() - MAX_CHANGES);
            changes.splice(MAX_CHANGES.., [more]);
        }
        changes
    }

    /// Returns the name of a setting that differs and that a reload cannot apply.
    pub fn needs_restart(&self, old: &Self) -> Option<&'static str> {
        let settings = [
            (self.listen != old.listen, "listen"),
            (self.admin != old.admin, "admin"),
            (self.tls.trust != old.tls.trust, "tls.trust"),
            (self.audit != old.audit, "[audit]"),
            (self.traces != old.traces, "[traces]"),
            (self.share != old.share, "[share]"),
            (self.deadlines.connect != old.deadlines.connect, "deadlines.connect"),
            // A file that was cut short must not turn off authentication or TLS.
            (self.keys.is_empty() && !old.keys.is_empty(), "[keys], from some to none,"),
            (self.tls.server.is_none() && old.tls.server.is_some(), "[tls], from on to off,"),
            (self.admin_token.is_none() && old.admin_token.is_some(), "admin_token, from one to none,"),
        ];
        settings.into_iter().find_map(|(differs, name)| differs.then_some(name))
    }
}

fn diff_tables(prefix: &str, old: &Table, new: &Table, changes: &mut Vec<String>) {
    let empty = Value::Table(Table::new());
    for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        let before = old.get(key);
        let after = new.get(key);
        match (before.unwrap_or(&empty), after.unwrap_or(&empty)) {
            (Value::Table(old), Value::Table(new)) if !old.is_empty() || !new.is_empty() => {
                diff_tables(&format!("{prefix}{key}."), old, new, changes)
            }
            _ if before != after => {
                changes.push(format!("{prefix}{key}: {} -> {}", show(before), show(after)))
            }
            _ => {}
        }
    }
}

fn show(value: Option<&Value>) -> String {
    let text = value.map_or("(none)".into(), Value::to_string);
    // A weak secret can be found from its hash, so hashes stay out of the log.
    if text.contains(SecretHash::PREFIX) {
        return "(hashed)".into();
    }
    text[..text.floor_char_boundary(MAX_VALUE_BYTES)].to_owned()
}
