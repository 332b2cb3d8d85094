//! Checks a JSON Web Token from the identity provider.
//!
//! [`VerifiedToken::verify`] does the costly part, whose result holds for as long as the configuration and the JWKS
//! do. [`VerifiedToken::check_time`] does the rest, for each request.

mod signatures;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, AlgorithmFamily, Validation};
use serde_json::Value;

use crate::core::config::{Jwt, KeySet};
use crate::core::engine::{Cause, Failure};
use crate::core::record::clip;

const MAX_TOKEN: usize = 16 << 10;
/// The provider's clock may differ from ours by this much.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(60);
/// A token without a `kid` is tried with this many keys at most, so that a forged one costs little.
const MAX_KEYS_TRIED: usize = 4;

/// What a token says that has the provider's signature, our issuer and our audience. It holds no part of the signature.
#[derive(Debug, PartialEq)]
pub struct VerifiedToken {
    pub subject: String,
    /// The keys that its claim names. There may be none.
    pub keys: BTreeSet<String>,
    expires: Timestamp,
    not_before: Option<Timestamp>,
}

/// Why a token is refused. No message holds text of the token's, since messages are recorded.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is over 16 KiB")]
    TooLarge,
    #[error("this is neither a key's secret nor a JWT that is signed with RS*, PS*, ES256, ES384 or EdDSA")]
    Malformed,
    #[error("the token is signed with a shared secret (HS*), and only the provider's public keys count")]
    Symmetric,
    #[error("the token is signed with a key that is not in the provider's JWKS")]
    UnknownKey,
    #[error("the token's signature is wrong")]
    Signature,
    #[error("the token's `iss` is not this gateway's jwt.issuer")]
    Issuer,
    #[error("the token's `aud` lacks this gateway's jwt.audience")]
    Audience,
    #[error("the token's claim `{0}` is missing, or of a wrong type")]
    Claim(String),
    #[error("the token expired at {0}; get a new one")]
    Expired(Timestamp),
    #[error("the token is not valid before {0}")]
    NotYetValid(Timestamp),
    #[error("the identity provider's keys cannot be fetched, so no token can be checked; try again shortly")]
    NoKeys,
}

impl VerifiedToken {
    pub fn verify(token: &[u8], jwt: &Jwt, keys: &KeySet) -> Result<Self, TokenError> {
        let claims = signed_claims(token, jwt, keys)?;
        let wrong = |name: &str| TokenError::Claim(name.to_owned());
        let time = |name: &str| {
            let Some(value) = claims.get(name) else { return Ok(None) };
            let time = value.as_f64().and_then(|seconds| Timestamp::from_second(seconds as i64).ok());
            time.map(Some).ok_or_else(|| wrong(name))
        };
        let subject = claim(&claims, &jwt.subject_claim).and_then(Value::as_str);
        let values = match claim(&claims, &jwt.claim) {
            Some(Value::Array(values)) => values.as_slice(),
            Some(value @ Value::String(_)) => std::slice::from_ref(value),
            _ => return Err(wrong(&jwt.claim)),
        };
        Ok(Self {
            subject: clip(subject.filter(|text| !text.is_empty()).ok_or_else(|| wrong(&jwt.subject_claim))?),
            keys: values.iter().filter_map(|value| jwt.key_names.get(value.as_str()?)).cloned().collect(),
            expires: time("exp")?.ok_or_else(|| wrong("exp"))?,
            not_before: time("nbf")?,
        })
    }

    pub fn check_time(&self, now: Timestamp) -> Result<(), TokenError> {
        if now.duration_since(self.expires) >= CLOCK_SKEW {
            return Err(TokenError::Expired(self.expires));
        }
        match self.not_before {
            Some(start) if start.duration_since(now) > CLOCK_SKEW => Err(TokenError::NotYetValid(start)),
            _ => Ok(()),
        }
    }
}

impl TokenError {
    /// Returns whether a newer JWKS might accept the token.
    pub fn calls_for_refresh(&self) -> bool {
        matches!(self, Self::UnknownKey | Self::NoKeys)
    }
}

impl From<TokenError> for Failure {
    fn from(error: TokenError) -> Self {
        let cause = match error {
            TokenError::NoKeys => Cause::JwksUnavailable,
            TokenError::Expired(_) => Cause::TokenExpired,
            _ => Cause::InvalidToken,
        };
        Self::new(cause, error.to_string())
    }
}

/// Returns the token's claims, if its signature, issuer and audience are right.
fn signed_claims(token: &[u8], jwt: &Jwt, keys: &KeySet) -> Result<Value, TokenError> {
    if token.len() > MAX_TOKEN {
        return Err(TokenError::TooLarge);
    }
    // Of the header only `alg` and `kid` are used. A key or an address in it is never followed.
    let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Malformed)?;
    if header.alg.family() == AlgorithmFamily::Hmac {
        return Err(TokenError::Symmetric);
    }
    signatures::install();
    let validation = validation(jwt, header.alg);
    let mut was_tried = false;
    for key in keys.candidates(header.kid.as_deref(), header.alg).take(MAX_KEYS_TRIED) {
        match jsonwebtoken::decode::<Value>(token, key, &validation).map_err(|error| error.into_kind()) {
            Ok(decoded) => return Ok(decoded.claims),
            Err(ErrorKind::InvalidSignature) => was_tried = true,
            Err(ErrorKind::InvalidIssuer) => return Err(TokenError::Issuer),
            Err(ErrorKind::InvalidAudience) => return Err(TokenError::Audience),
            Err(ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name)) => {
                return Err(TokenError::Claim(name));
            }
            Err(_) => return Err(TokenError::Malformed),
        }
    }
    if was_tried && header.kid.is_some() {
        return Err(TokenError::Signature);
    }
    // The token is refused either way. One of another provider gets the better reason, and causes no fetch.
    match jsonwebtoken::dangerous::insecure_decode_claims::<Value>(token) {
        Ok(claims) if claims["iss"] == jwt.issuer => Err(TokenError::UnknownKey),
        Ok(_) => Err(TokenError::Issuer),
        Err(_) => Err(TokenError::Malformed),
    }
}

fn validation(jwt: &Jwt, algorithm: Algorithm) -> Validation {
    let mut validation = Validation::new(algorithm);
    validation.set_issuer(&[&jwt.issuer]);
    validation.set_audience(&[&jwt.audience]);
    validation.set_required_spec_claims(&["iss", "aud"]);
    // The library would read the clock. Times are checked by `check_time`, also for a token from the cache.
    validation.validate_exp = false;
    validation
}

/// Looks a claim up. A dot leads into an object, or is part of a name, as in `kubernetes.io.namespace`.
fn claim<'c>(claims: &'c Value, path: &str) -> Option<&'c Value> {
    claims.get(path).or_else(|| {
        path.match_indices('.').find_map(|(dot, _)| claim(claims.get(&path[..dot])?, &path[dot + 1..]))
    })
}
