//! A JSON Web Key Set (RFC 7517): the public keys with which an identity provider's tokens are checked.

use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind};
use serde_json::Value;

const MAX_BYTES: usize = 1 << 20;
const MAX_KEYS: usize = 100;

/// The keys of a JWKS that can check a signature. It has at least one, and none is symmetric.
#[derive(Debug, PartialEq)]
pub struct KeySet(Vec<PublicKey>);

#[derive(Debug)]
struct PublicKey {
    jwk: Jwk,
    algorithms: Vec<Algorithm>,
    key: DecodingKey,
}

/// Why a text is no usable JWKS. No message quotes the text, which may hold a private key.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum JwksError {
    #[error("it is over 1 MiB")]
    TooLarge,
    #[error("it is not a JWKS, which is JSON like {{\"keys\": [...]}}")]
    NotAKeySet,
    #[error("it is the provider's discovery document; give the address in its `jwks_uri`")]
    Discovery,
    #[error("it has over {MAX_KEYS} keys")]
    TooManyKeys,
    #[error("it holds a private key; give only the public ones")]
    PrivateKey,
    #[error("it has no key for signatures that is RSA of 2048 to 8192 bits, P-256, P-384 or Ed25519")]
    NoUsableKey,
}

impl KeySet {
    /// Keys of other kinds are skipped, as the RFC asks, since providers list their encryption keys too.
    pub fn parse(bytes: &[u8]) -> Result<Self, JwksError> {
        if bytes.len() > MAX_BYTES {
            return Err(JwksError::TooLarge);
        }
        let json: Value = serde_json::from_slice(bytes).map_err(|_| JwksError::NotAKeySet)?;
        let Some(listed) = json["keys"].as_array() else {
            return Err(if json["jwks_uri"].is_string() {
                JwksError::Discovery
            } else {
                JwksError::NotAKeySet
            });
        };
        if listed.len() > MAX_KEYS {
            return Err(JwksError::TooManyKeys);
        }
        if listed.iter().any(|key| key.get("d").is_some()) {
            return Err(JwksError::PrivateKey);
        }
        let keys: Vec<_> = listed.iter().filter_map(PublicKey::read).collect();
        if keys.is_empty() { Err(JwksError::NoUsableKey) } else { Ok(Self(keys)) }
    }

    /// Returns the keys that may have signed a token with this `kid` and `alg`.
    pub fn candidates(&self, id: Option<&str>, algorithm: Algorithm) -> impl Iterator<Item = &DecodingKey> {
        let fits = move |key: &&PublicKey| {
            let has_other_id = id.zip(key.jwk.common.key_id.as_deref()).is_some_and(|(id, own)| id != own);
            !has_other_id && key.algorithms.contains(&algorithm)
        };
        self.0.iter().filter(fits).map(|key| &key.key)
    }
}

impl PublicKey {
    fn read(json: &Value) -> Option<Self> {
        let jwk: Jwk = serde_json::from_value(json.clone()).ok()?;
        let common = &jwk.common;
        let is_for_signatures = matches!(common.public_key_use, None | Some(PublicKeyUse::Signature))
            && common.key_operations.as_ref().is_none_or(|uses| uses.contains(&KeyOperations::Verify));
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        let mut algorithms = match (&jwk.algorithm, key.kind()) {
            (AlgorithmParameters::RSA(_), DecodingKeyKind::RsaModulusExponent { n, .. }) => {
                let bytes = n.iter().skip_while(|byte| **byte == 0).count();
                (256..=1024).contains(&bytes).then(|| AlgorithmFamily::Rsa.algorithms().to_vec())?
            }
            (AlgorithmParameters::EllipticCurve(own), DecodingKeyKind::SecretOrDer(point)) => {
                match (&own.curve, point.len()) {
                    (EllipticCurve::P256, 65) => vec![Algorithm::ES256],
                    (EllipticCurve::P384, 97) => vec![Algorithm::ES384],
                    _ => return None,
                }
            }
            (AlgorithmParameters::OctetKeyPair(own), DecodingKeyKind::SecretOrDer(point))
                if own.curve == EllipticCurve::Ed25519 && point.len() == 32 =>
            {
                vec![Algorithm::EdDSA]
            }
            _ => return None,
        };
        if let Some(only) = common.key_algorithm {
            algorithms.retain(|algorithm| only == (*algorithm).into());
        }
        (is_for_signatures && !algorithms.is_empty()).then_some(Self { jwk, algorithms, key })
    }
}

impl PartialEq for PublicKey {
    fn eq(&self, other: &Self) -> bool {
        self.jwk == other.jwk
    }
}
