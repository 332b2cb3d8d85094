//! `[jwt]`, hashes, `expires`, and the settings for callers without a key.

use jiff::Timestamp;

use super::parse;

const JWT: &str =
    "[keys.a]\n[jwt]\nissuer = 'i'\naudience = 'a'\njwks = 'https://i.test/keys'\nclaim = 'c'\n";
/// This is what `printf abc | sha256sum` prints.
const ABC: &str = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

#[test]
fn each_mistake_is_named() {
    let jwt = |from: &str, to: &str| JWT.replace(from, to);
    let key = |rest: &str| format!("[keys.a]\nsecrets = ['env:A']\n{rest}");
    let nothing = "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    for (text, says) in [
        (jwt("issuer = 'i'\n", ""), "missing field `issuer`"),
        (jwt("audience = 'a'\n", ""), "missing field `audience`"),
        (jwt("'i'", "'i '"), "jwt.issuer is empty, or has space"),
        (jwt("'i'", "'https://i.test/.well-known/openid-configuration'"), "jwt.issuer is the tokens' `iss`"),
        (jwt("'a'", "''"), "jwt.audience is empty"),
        (jwt("'c'", "'exp'"), "jwt.claim: `exp` says nothing"),
        (jwt("'c'", "'$.groups'"), "jwt.claim is not a claim's name"),
        (format!("{JWT}subject_claim = ''"), "jwt.subject_claim is not"),
        (jwt("https:", "http:"), "jwt.jwks: use https or a file"),
        (jwt("//", "//u:hunter2@"), "a user name or a password"),
        (jwt("/keys", "/.well-known/openid-configuration"), "jwks_uri"),
        (jwt("https://i.test/keys", "keys.pem"), "jwt.jwks: keys.pem: it is not a JWKS"),
        (jwt("[keys.a]", ""), "no key that the claim `c` could name"),
        (format!("{JWT}[keys.b]\nclaim_values = ['a']"), "`a` names both `a` and `b`"),
        (format!("{JWT}[keys.b]\nclaim_values = []"), "key `b` needs secrets"),
        ("[keys.a]".into(), "key `a` needs secrets"),
        (key("claim_values = ['x']"), "need a [jwt] table"),
        (key("expires = '30.06.2030'"), "expires takes a date"),
        (key("expires = 2030-06-30T12:00:00"), "with its offset"),
        (key("expires = 1900000000"), "expires takes a date"),
        (format!("keys.a.secrets = ['{}']", &ABC[7..]), "begin it with sha256:"),
        ("keys.a.secrets = ['sha256:abc']".into(), "64 hexadecimal digits"),
        (format!("keys.a.secrets = ['{nothing}']"), "an empty secret"),
        (format!("keys.a.secrets = ['{ABC}']\nkeys.b.secrets = ['env:abc']"), "share a secret"),
        ("hosts = ['*']".into(), "write a name like"),
        ("hosts = ['https://llm.test']".into(), "without a scheme"),
        ("origins = ['chat.test']".into(), "write an origin like"),
        ("origins = ['https://chat.test/app']".into(), "without a path"),
    ] {
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(says) && !error.contains("hunter2"), "{text}\n{error}");
    }
}

#[test]
fn a_hash_stands_for_its_secret_and_is_not_one_itself() {
    let before = parse("keys.a.secrets = ['env:A']").unwrap();
    for entry in [ABC.to_owned(), format!("env:{ABC}")] {
        let config = parse(&format!("keys.a.secrets = ['{entry}']")).unwrap();
        assert!(config.key(b"abc").is_some() && config.key(ABC.as_bytes()).is_none());
        assert!(!config.changes_since(&before).concat().contains("ba7816"));
    }
}

#[test]
fn a_key_is_announced_two_weeks_before_it_expires() {
    for written in ["2030-06-30", "'2030-06-30'", "2030-06-30T02:00:00+02:00", "'2030-06-30 00:00Z'"] {
        let config = parse(&format!("[keys.a]\nsecrets = ['env:A']\nexpires = {written}")).unwrap();
        let said = |now: &str| config.expiring_keys(now.parse::<Timestamp>().unwrap()).collect::<String>();
        assert_eq!(
            ["2030-06-15T23:59:59Z", "2030-06-16T00:00:00Z", "2030-06-30T00:00:00Z"].map(said),
            ["", "key `a` expires at 2030-06-30T00:00:00Z", "key `a` expired at 2030-06-30T00:00:00Z"],
            "{written}"
        );
    }
}

#[test]
fn an_engines_key_is_lent_beyond_loopback_only_if_that_is_meant() {
    let lending = |top: &str| parse(&format!("{top}\n[pools.p]\nbackends = ['a:1']\napi_key = 'env:K'"));
    for listen in ["0.0.0.0:80", "[::]:80", "192.0.2.1:80"] {
        let listen = format!("listen = '{listen}'");
        let error = lending(&listen).unwrap_err().message;
        assert!(error.contains("pool `p`") && error.contains("anonymous = true"), "{error}");
        assert!(lending(&format!("{listen}\nanonymous = true")).is_ok());
        assert!(lending(&format!("{listen}\nkeys.a.secrets = ['env:A']")).is_ok());
        assert!(parse(&format!("{listen}\npools.p.backends = ['a:1']")).is_ok());
    }
    assert!(lending("").is_ok() && lending("listen = '[::ffff:127.0.0.1]:80'").is_ok());
}
