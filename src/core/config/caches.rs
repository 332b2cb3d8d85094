//! The prefix cache that each caller uses: its key's own, a group's, or that of all anonymous callers.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Key;
use super::error::BuildError;
use super::raw::{Named, RawKey, Text};

const MAX_GROUP_NAME: usize = 64;
/// Keys that all said one of these would share a cache, where their author meant the opposite.
const MISLEADING_NAMES: [&str; 11] =
    ["off", "no", "none", "false", "disabled", "default", "own", "self", "private", "isolated", "separate"];

/// The cache of every caller.
///
/// Salts follow from the configuration alone, so they are the same on every replica and after a restart. They are keyed
/// by the audit secret. Without one, each is keyed by the first secret among the keys that use it, if they have any.
#[derive(Debug)]
pub struct Caches {
    by_key: BTreeMap<String, Cache>,
    anonymous: Cache,
    /// Whether callers use more than one cache. If not, there is nobody to keep a prompt from.
    pub are_several: bool,
}

#[derive(Debug)]
pub struct Cache {
    pub group: Option<String>,
    /// The key of the hash that makes this cache's salts.
    salt_key: blake3::Hash,
}

impl Caches {
    pub(super) fn build(
        raw: &Named<RawKey>,
        keys: &BTreeMap<String, Key>,
        audit_key: Option<blake3::Hash>,
        admits_anonymous: bool,
    ) -> Result<Self, BuildError> {
        let groups: HashMap<_, _> = raw
            .iter()
            .map(|(name, key)| (name.get_ref(), key.cache.as_ref().map(|group| group.get_ref())))
            .collect();
        let audit_secret = audit_key.as_ref().map(|key| key.as_bytes().as_slice());
        let mut group_secrets = HashMap::new();
        for (raw_key, key) in raw.values().zip(keys.values()) {
            if let Some((group, secret)) = raw_key.cache.as_ref().zip(key.first_secret()) {
                group_secrets.entry(group.get_ref()).or_insert(secret);
            }
        }
        let mut by_key = BTreeMap::new();
        for (raw_key, (name, key)) in raw.values().zip(keys) {
            let cache = match &raw_key.cache {
                Some(text) => {
                    check_group(text, name, &groups)?;
                    let group = text.get_ref();
                    let secret = audit_secret.or(group_secrets.get(group).copied());
                    Cache { group: Some(group.clone()), salt_key: salt_key("group", group, secret) }
                }
                None => Cache {
                    group: None,
                    salt_key: salt_key("key", name, audit_secret.or(key.first_secret())),
                },
            };
            by_key.insert(name.clone(), cache);
        }
        let distinct: HashSet<_> = by_key.values().map(|cache| cache.salt_key).collect();
        Ok(Self {
            are_several: distinct.len() + usize::from(admits_anonymous) > 1,
            anonymous: Cache { group: None, salt_key: salt_key("anonymous", "", audit_secret) },
            by_key,
        })
    }

    /// Returns the cache of the key with this name, or of anonymous callers. It is `None` without `[keys]`.
    pub fn of(&self, key: Option<&str>) -> Option<&Cache> {
        match key {
            Some(name) => self.by_key.get(name),
            None => (!self.by_key.is_empty()).then_some(&self.anonymous),
        }
    }
}

impl Cache {
    /// Returns the salt for the engine. No choice of `client_salt` gives one of another cache or of other arms.
    pub fn salt(&self, arms: &str, client_salt: &[u8]) -> String {
        let mut hasher = blake3::Hasher::new_keyed(self.salt_key.as_bytes());
        hasher.update(&(arms.len() as u64).to_le_bytes()).update(arms.as_bytes()).update(client_salt);
        // The salt is hex, because vLLM refuses some of base64's characters.
        hasher.finalize().to_hex()[..32].to_owned()
    }

    /// Returns the text that goes before a client's id for an image or other media.
    pub fn media_prefix(&self) -> String {
        // The salt of arms ends in a comma, so no request has this one.
        format!("{}-", &self.salt("media", b"")[..16])
    }

    /// Returns bytes that differ from one cache to the next. They must not be shown, since they key the salts.
    pub fn identity(&self) -> &[u8] {
        self.salt_key.as_bytes()
    }
}

fn salt_key(kind: &str, name: &str, secret: Option<&[u8]>) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_derive_key("tokenweir cache salt 1");
    for part in [kind.as_bytes(), name.as_bytes(), secret.unwrap_or_default()] {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize()
}

/// `groups` has each key's group, by the key's name.
fn check_group(text: &Text, key: &str, groups: &HashMap<&String, Option<&String>>) -> Result<(), BuildError> {
    let group = text.get_ref();
    let is_plain = group.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if !is_plain || !(1..=MAX_GROUP_NAME).contains(&group.len()) {
        let message = format!(
            "the cache group {:?} of key `{key}` must be a name of 1 to {MAX_GROUP_NAME} letters, digits and _-.",
            &group[..group.floor_char_boundary(MAX_GROUP_NAME)]
        );
        return Err(BuildError::at(text, message));
    }
    if MISLEADING_NAMES.iter().any(|name| name.eq_ignore_ascii_case(group)) {
        let message = format!(
            "the cache group `{group}` of key `{key}` reads as a setting, but keys with the same group share a cache; \
             leave `cache` out to give the key its own, or choose another name"
        );
        return Err(BuildError::at(text, message));
    }
    // Naming another key reads as joining its cache, which takes that key's consent.
    if groups.get(group).is_some_and(|its_group| *its_group != Some(group)) {
        let message = format!(
            "the cache group `{group}` of key `{key}` is the name of a key that is not in it; give that key \
             cache = \"{group}\" too, or choose another name"
        );
        return Err(BuildError::at(text, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::core::config::tests::parse;

    const KEYS: &str = "keys.a.secrets = ['env:A']\nkeys.b.secrets = ['env:B']\nkeys.c.secrets = ['env:C']\n";

    fn salt(config: &str, key: Option<&str>) -> String {
        parse(config).unwrap().caches.of(key).unwrap().salt("", b"")
    }

    #[test]
    fn only_the_keys_of_one_group_have_the_same_salt() {
        let grouped = format!("{KEYS}keys.a.cache = 'g'\nkeys.b.cache = 'g'");
        for (config, expected) in [(KEYS, 4), (&grouped, 3)] {
            let salts = [Some("a"), Some("b"), Some("c"), None].map(|key| salt(config, key));
            assert_eq!(
                (BTreeSet::from(salts.clone()).len(), salts[0] == salts[1]),
                (expected, expected == 3)
            );
        }
        assert!(parse("").unwrap().caches.of(None).is_none());
    }

    #[test]
    fn a_salt_depends_on_a_secret_and_with_an_audit_secret_outlasts_a_rotation() {
        let salt =
            |audit: &str, secrets: &str| salt(&format!("{audit}\nkeys.a.secrets = {secrets}"), Some("a"));
        assert_eq!(salt("", "['env:OLD']"), salt("", "['env:OLD', 'env:NEW']"));
        assert_ne!(salt("", "['env:OLD']"), salt("", "['env:NEW']"));
        let (one, two) = ("audit.secret = 'env:ONE'", "audit.secret = 'env:TWO'");
        assert_eq!(salt(one, "['env:OLD']"), salt(one, "['env:NEW']"));
        assert_ne!(salt(one, "['env:OLD']"), salt(two, "['env:OLD']"));
    }

    #[test]
    fn keys_without_secrets_have_salts_of_their_own_and_leave_a_groups_salt_keyed() {
        let jwt = "jwt = { issuer = 'i', audience = 'a', jwks = 'https://i.test/keys', claim = 'c' }";
        let apart = format!("{jwt}\n[keys.a]\n[keys.b]");
        assert_ne!(salt(&apart, Some("a")), salt(&apart, Some("b")));
        let [one, two] = ["ONE", "TWO"].map(|name| {
            format!("{jwt}\nkeys.a.cache = 'g'\nkeys.b = {{ cache = 'g', secrets = ['env:{name}'] }}")
        });
        assert_eq!(salt(&one, Some("a")), salt(&one, Some("b")));
        assert_ne!(salt(&one, Some("a")), salt(&two, Some("a")));
    }

    #[test]
    fn a_clients_salt_cannot_stand_for_an_arm() {
        let config = parse(KEYS).unwrap();
        let cache = config.caches.of(Some("a")).unwrap();
        assert_ne!(cache.salt("e=x@1,", b""), cache.salt("", b"e=x@1,"));
    }

    #[test]
    fn a_bad_group_is_an_error_that_names_it() {
        for (group, says) in [
            ("", r#"group "" of key `a`"#),
            ("x y", r#""x y""#),
            ("b", "group `b` of key `a`"),
            ("Off", "leave `cache` out"),
        ] {
            let error = parse(&format!("{KEYS}keys.a.cache = '{group}'")).unwrap_err();
            assert!(error.message.contains(says) && error.line == Some(4), "{error}");
        }
        assert!(parse(&format!("{KEYS}keys.a.cache = 'b'\nkeys.b.cache = 'b'")).is_ok());
    }
}
