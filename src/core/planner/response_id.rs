//! The id that the gateway gives a stored response. It says whose the response is and which backend has it, so any
//! replica can answer for it without shared state.
//!
//! An id is `resp_` and, in hex, a nonce, a hash of the nonce and the key's name, and a hash of the nonce and the backend.
//! The first hash needs no secret: a client can make an id that passes for its own key, but the response of another key
//! is stored under that key's hash. So ownership outlasts the change of any secret. The second hash is keyed by the
//! audit secret, if there is one.

use crate::core::config::Config;
use crate::core::routing::BackendId;

/// SGLang refuses an id that starts otherwise.
const PREFIX: &str = "resp_";
const NONCE_BYTES: usize = 12;
/// With these sizes an id has 61 characters, and OpenAI's API allows 64.
const TAG_BYTES: usize = 8;

type Tag = [u8; TAG_BYTES];

pub struct ResponseId {
    nonce: [u8; NONCE_BYTES],
    owner: Tag,
    backend: Tag,
}

impl ResponseId {
    /// `random` must not repeat or be guessable, because anonymous callers are all one owner.
    pub fn new(config: &Config, key: Option<&str>, backend: BackendId, random: &[u8]) -> Self {
        let nonce = start_of(blake3::hash(random));
        Self { nonce, owner: owner_tag(&nonce, key), backend: backend_tag(&nonce, config, backend) }
    }

    /// Returns `None` for an id of any other form, such as an engine's own.
    pub fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; NONCE_BYTES + 2 * TAG_BYTES];
        hex::decode_to_slice(text.strip_prefix(PREFIX)?, &mut bytes).ok()?;
        let (nonce, tags) = bytes.split_first_chunk()?;
        Some(Self { nonce: *nonce, owner: *tags.first_chunk()?, backend: *tags.last_chunk()? })
    }

    pub fn belongs_to(&self, key: Option<&str>) -> bool {
        self.owner == owner_tag(&self.nonce, key)
    }

    pub fn is_on(&self, config: &Config, backend: BackendId) -> bool {
        self.backend == backend_tag(&self.nonce, config, backend)
    }
}

impl std::fmt::Display for ResponseId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode([&self.nonce[..], &self.owner, &self.backend].concat()))
    }
}

/// Returns the text that goes before an id of the client's own choice. No such id then equals or begins another key's,
/// or one that an engine made.
pub(super) fn id_prefix(key: Option<&str>) -> String {
    format!("{}-", hex::encode(owner_tag(&[0; NONCE_BYTES], key)))
}

fn owner_tag(nonce: &[u8; NONCE_BYTES], key: Option<&str>) -> Tag {
    let mut hasher = blake3::Hasher::new_derive_key("tokenweir response owner 1");
    hasher.update(nonce).update(&[u8::from(key.is_some())]).update(key.unwrap_or_default().as_bytes());
    start_of(hasher.finalize())
}

fn backend_tag(nonce: &[u8; NONCE_BYTES], config: &Config, backend: BackendId) -> Tag {
    let mut hasher = blake3::Hasher::new_derive_key("tokenweir response backend 1");
    hasher.update(nonce).update(&backend.to_bytes());
    if let Some(secret) = &config.audit.key {
        hasher.update(secret.as_bytes());
    }
    start_of(hasher.finalize())
}

fn start_of<const N: usize>(hash: blake3::Hash) -> [u8; N] {
    std::array::from_fn(|index| hash.as_bytes()[index])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    #[test]
    fn an_id_names_one_owner_and_one_backend() {
        let config = parse("audit.secret = 'env:S'").unwrap();
        let [here, there] = ["here", "there"].map(BackendId::of);
        let text = ResponseId::new(&config, Some("a"), here, b"1").to_string();
        let id = ResponseId::parse(&text).unwrap();
        assert_eq!(text.len(), 61);
        assert_eq!(
            [Some("a"), Some("b"), Some(""), None].map(|key| id.belongs_to(key)),
            [true, false, false, false]
        );
        assert_eq!([here, there].map(|backend| id.is_on(&config, backend)), [true, false]);
        assert!(!id.is_on(&parse("").unwrap(), here));
        // An id that is edited to pass for another key is another id, under which the engine has nothing.
        let edited = ResponseId { owner: owner_tag(&id.nonce, Some("b")), ..id };
        assert!(edited.belongs_to(Some("b")) && !edited.to_string().eq_ignore_ascii_case(&text));
        for other in [&text[..60], &text[1..], &format!("{text}0"), "resp_0123456789abcdef0123456789abcdef"] {
            assert!(ResponseId::parse(other).is_none(), "{other}");
        }
    }
}
