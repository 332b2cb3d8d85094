use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::json;

use super::*;
use crate::core::config::JwksError;
use crate::core::config::tests::parse;

/// A JWKS, with a token for each algorithm. Python's `cryptography` signed them, and the private keys were not kept.
const VECTORS: &str = include_str!("vectors.json");

/// An identity provider with one signing key, which follows from its id.
pub struct TestProvider {
    id: u8,
    key: Ed25519KeyPair,
}

impl TestProvider {
    pub const CONFIG: &str = "[keys.a]\n[keys.b]\nclaim_values = ['/ml/b', 'b-admins']\n[jwt]\n\
        issuer = 'https://idp.test'\naudience = 'weir'\njwks = 'https://idp.test/keys'\nclaim = 'team'\n";

    pub fn new(id: u8) -> Self {
        Self { id, key: Ed25519KeyPair::from_seed_unchecked(&[id; 32]).unwrap() }
    }

    pub fn jwks(&self) -> String {
        let x = URL_SAFE_NO_PAD.encode(self.key.public_key());
        json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": self.id.to_string(), "x": x}]}).to_string()
    }

    /// Returns a good token, but for `changes`, in which `null` removes a claim.
    pub fn token(&self, changes: Value) -> String {
        self.sign(json!({"alg": "EdDSA", "kid": self.id.to_string()}), changes)
    }

    fn sign(&self, header: Value, changes: Value) -> String {
        let mut claims = json!({"iss": "https://idp.test", "aud": "weir", "sub": "ada", "team": "a", "exp": 4_102_444_800_u64});
        let members = claims.as_object_mut().unwrap();
        members.extend(changes.as_object().unwrap().clone());
        members.retain(|_, value| !value.is_null());
        let message = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{message}.{}", URL_SAFE_NO_PAD.encode(self.key.sign(message.as_bytes())))
    }
}

fn verify_with(config: &str, jwks: &str, token: &str) -> Result<VerifiedToken, TokenError> {
    let jwt = parse(config).unwrap().jwt.unwrap();
    VerifiedToken::verify(token.as_bytes(), &jwt, &KeySet::parse(jwks.as_bytes()).unwrap())
}

fn verify(token: &str) -> Result<VerifiedToken, TokenError> {
    verify_with(TestProvider::CONFIG, &TestProvider::new(1).jwks(), token)
}

#[test]
fn each_algorithm_accepts_its_signature_and_no_other_claims_under_it() {
    let vectors: Value = serde_json::from_str(VECTORS).unwrap();
    let tokens = vectors["tokens"].as_object().unwrap();
    assert_eq!(tokens.len(), 9);
    let other = TestProvider::new(1).token(json!({"team": "b-admins"}));
    for (algorithm, token) in tokens {
        let verify =
            |token: &str| verify_with(TestProvider::CONFIG, VECTORS, token).map(|token| token.subject);
        let mut parts: Vec<_> = token.as_str().unwrap().split('.').collect();
        assert_eq!(verify(&parts.join(".")), Ok("ada".into()), "{algorithm}");
        parts[1] = other.split('.').nth(1).unwrap();
        assert_eq!(verify(&parts.join(".")), Err(TokenError::Signature), "{algorithm}");
    }
}

#[test]
fn a_key_that_names_its_algorithm_serves_no_other() {
    let mut vectors: Value = serde_json::from_str(VECTORS).unwrap();
    vectors["keys"][0]["alg"] = "RS256".into();
    let passes = |algorithm: &str| {
        verify_with(
            TestProvider::CONFIG,
            &vectors.to_string(),
            vectors["tokens"][algorithm].as_str().unwrap(),
        )
        .is_ok()
    };
    assert_eq!(["RS256", "PS256", "RS512"].map(passes), [true, false, false]);
}

#[test]
fn each_fault_of_a_token_is_named() {
    use TokenError::*;
    let (provider, stranger) = (TestProvider::new(1), TestProvider::new(2));
    let headed = |header| provider.sign(header, json!({}));
    let strangers_key = serde_json::from_str::<Value>(&stranger.jwks()).unwrap()["keys"][0].take();
    for (token, expected) in [
        (provider.token(json!({"iss": "https://idp.test/"})), Issuer),
        (provider.token(json!({"iss": null})), Claim("iss".into())),
        (provider.token(json!({"aud": ["other"]})), Audience),
        (provider.token(json!({"aud": []})), Audience),
        (provider.token(json!({"aud": null})), Claim("aud".into())),
        (provider.token(json!({"exp": null})), Claim("exp".into())),
        (provider.token(json!({"exp": "4102444800"})), Claim("exp".into())),
        (provider.token(json!({"exp": 1e30})), Claim("exp".into())),
        (provider.token(json!({"nbf": "soon"})), Claim("nbf".into())),
        (provider.token(json!({"sub": null})), Claim("sub".into())),
        (provider.token(json!({"team": null})), Claim("team".into())),
        (provider.token(json!({"team": {"a": true}})), Claim("team".into())),
        (provider.token(json!({"padding": "x".repeat(MAX_TOKEN)})), TooLarge),
        (headed(json!({"alg": "none"})), Malformed),
        (headed(json!({"alg": "HS256", "kid": "1"})), Symmetric),
        (headed(json!({"alg": "ES256", "kid": "1"})), UnknownKey),
        (headed(json!({"alg": "EdDSA", "kid": "1", "crit": ["new"], "new": 1})), Malformed),
        (stranger.token(json!({})), UnknownKey),
        (stranger.token(json!({"iss": "https://other.test"})), Issuer),
        (stranger.sign(json!({"alg": "EdDSA", "kid": "1"}), json!({})), Signature),
        (stranger.sign(json!({"alg": "EdDSA", "jwk": strangers_key}), json!({})), UnknownKey),
        ("a.b.c".into(), Malformed),
    ] {
        assert_eq!(verify(&token), Err(expected), "{token:.300}");
    }
    assert!(verify(&provider.token(json!({"aud": ["other", "weir"]}))).is_ok());
    assert!(verify(&headed(json!({"alg": "EdDSA"}))).is_ok());
}

#[test]
fn a_token_holds_between_its_times_with_a_minute_for_clocks_that_differ() {
    let token = verify(&TestProvider::new(1).token(json!({"nbf": 1000, "exp": 2000.5}))).unwrap();
    let holds = |second| token.check_time(Timestamp::from_second(second).unwrap()).is_ok();
    assert_eq!([939, 940, 2059, 2060].map(holds), [false, true, true, false]);
}

#[test]
fn a_claim_is_a_string_or_a_list_at_any_depth() {
    let provider = TestProvider::new(1);
    for (claim, claims, keys) in [
        ("team", json!({"team": "b"}), ""),
        ("team", json!({"team": ["staff", 7, "/ml/b", "b-admins"]}), "b"),
        ("team", json!({"team": ["b-admins", "a"]}), "a b"),
        ("realm_access.roles", json!({"realm_access": {"roles": ["/ml/b"]}}), "b"),
        ("kubernetes.io.namespace", json!({"kubernetes.io": {"namespace": "a"}}), "a"),
        ("https://corp.test/team", json!({"https://corp.test/team": "/ml/b"}), "b"),
    ] {
        let config = TestProvider::CONFIG.replace("'team'", &format!("'{claim}'"));
        let token = verify_with(&config, &provider.jwks(), &provider.token(claims)).unwrap();
        assert_eq!(Vec::from_iter(token.keys).join(" "), keys, "{claim}");
    }
}

#[test]
fn a_jwks_without_a_usable_public_key_is_refused() {
    let good = serde_json::from_str::<Value>(VECTORS).unwrap()["keys"][0].take();
    let with = |name: &str, value: Value| {
        let mut key = good.clone();
        key[name] = value;
        json!({"keys": [key]})
    };
    for (jwks, expected) in [
        (json!([]), JwksError::NotAKeySet),
        (json!({"jwks_uri": "https://idp.test/keys"}), JwksError::Discovery),
        (json!({"keys": []}), JwksError::NoUsableKey),
        (json!({"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}), JwksError::NoUsableKey),
        (with("n", URL_SAFE_NO_PAD.encode([255; 128]).into()), JwksError::NoUsableKey),
        (with("use", "enc".into()), JwksError::NoUsableKey),
        (with("alg", "HS256".into()), JwksError::NoUsableKey),
        (with("d", "AQAB".into()), JwksError::PrivateKey),
        (with("padding", "x".repeat(1 << 20).into()), JwksError::TooLarge),
        (json!({"keys": vec![&good; 101]}), JwksError::TooManyKeys),
    ] {
        assert_eq!(KeySet::parse(jwks.to_string().as_bytes()), Err(expected));
    }
    assert!(KeySet::parse(json!({"keys": [{"kty": "new"}, 7, good]}).to_string().as_bytes()).is_ok());
}
