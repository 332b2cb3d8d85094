//! Works out where spans and audit lines go, from the configuration and the `OTEL_*` variables. A variable that would
//! change where or how they are sent, and that we cannot follow, is refused by its name.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use crate::core::config::Config;

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const SAMPLERS: [&str; 6] = [
    "always_on",
    "always_off",
    "traceidratio",
    "parentbased_always_on",
    "parentbased_always_off",
    "parentbased_traceidratio",
];
/// The SDK reads these, and would pass over a bad value in silence.
const COUNTS_OF_THE_SDK: [&str; 6] = [
    "OTEL_BSP_SCHEDULE_DELAY",
    "OTEL_BSP_MAX_QUEUE_SIZE",
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT",
    "OTEL_SPAN_EVENT_COUNT_LIMIT",
    "OTEL_SPAN_LINK_COUNT_LIMIT",
];
/// The other variables that we follow, besides those of the OTLP exporters.
const FOLLOWED: [&str; 8] = [
    "OTEL_SDK_DISABLED",
    "OTEL_SERVICE_NAME",
    "OTEL_RESOURCE_ATTRIBUTES",
    "OTEL_TRACES_EXPORTER",
    "OTEL_LOGS_EXPORTER",
    "OTEL_TRACES_SAMPLER",
    "OTEL_TRACES_SAMPLER_ARG",
    "OTEL_PROPAGATORS",
];
const EXPORTER_OPTIONS: [&str; 5] = ["ENDPOINT", "PROTOCOL", "HEADERS", "TIMEOUT", "COMPRESSION"];

/// The `OTEL_*` variables that are set. By the specification, an empty one is not.
pub struct Variables(BTreeMap<String, String>);

#[derive(Default)]
pub struct Collectors {
    pub traces: Option<Collector>,
    pub logs: Option<Collector>,
    /// What the operator should be told at the start.
    pub warnings: Vec<String>,
}

/// Where and how one signal is sent, by OTLP over HTTP with protobuf.
#[derive(Clone)]
pub struct Collector {
    pub url: String,
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub gzip: bool,
}

impl Collector {
    /// Returns the URL without its query, which may hold a token.
    pub fn address(&self) -> &str {
        self.url.split_once('?').map_or(&self.url, |(address, _)| address)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{name}: {why}")]
pub struct RefusedVariable {
    name: String,
    why: String,
}

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
enum Signal {
    Traces,
    Logs,
}

impl FromIterator<(String, String)> for Variables {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(all: I) -> Self {
        Self(all.into_iter().filter(|(name, value)| name.starts_with("OTEL_") && !value.is_empty()).collect())
    }
}

impl Variables {
    pub fn of_process() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    /// An address in the configuration comes before one in a variable, as code does in OpenTelemetry's SDKs.
    pub fn collectors(&self, config: &Config) -> Result<Collectors, RefusedVariable> {
        let mut found = Collectors::default();
        let is_disabled = self.word("OTEL_SDK_DISABLED").is_some_and(|word| word == "true");
        let choice = |signal| if is_disabled { Ok(Some(false)) } else { self.choice(signal) };

        let has_endpoint = self.option(Signal::Traces, "ENDPOINT").is_some();
        if choice(Signal::Traces)?.unwrap_or(has_endpoint || config.traces.is_some()) {
            self.check_tracing()?;
            let configured = config.traces.as_ref().and_then(|traces| traces.endpoint.as_deref());
            found.traces = Some(self.collector(Signal::Traces, configured)?);
        } else if config.traces.is_some() {
            let cause = if is_disabled { "OTEL_SDK_DISABLED" } else { "OTEL_TRACES_EXPORTER" };
            found.warnings.push(format!("{cause} switches spans off, so [traces] has no effect"));
        }

        // A cluster may give every pod the common endpoint, and that alone must not send the audit log anywhere.
        let logs_choice = choice(Signal::Logs)?;
        let has_endpoint = self.0.contains_key("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT");
        if config.audit.otlp.is_some() || logs_choice.unwrap_or(has_endpoint) {
            found.logs = Some(self.collector(Signal::Logs, config.audit.otlp.as_deref())?);
            if logs_choice == Some(false) {
                let cause = if is_disabled { "OTEL_SDK_DISABLED" } else { "OTEL_LOGS_EXPORTER" };
                found.warnings.push(format!("{cause} does not stop the copy that audit.otlp asks for"));
            }
        }

        let files = ["OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"];
        if let Some(name) = files.iter().find(|name| !is_disabled && self.0.contains_key(**name)) {
            return Err(refused(
                name,
                "OpenTelemetry's configuration file is not supported; use the variables",
            ));
        }
        if found.traces.is_some() || found.logs.is_some() {
            let unknown = self.0.keys().filter(|name| !is_followed(name));
            found.warnings.extend(unknown.map(|name| format!("{name} is not supported, and has no effect")));
        }
        Ok(found)
    }

    /// Returns whether the signal's exporter is switched on, if a variable says.
    fn choice(&self, signal: Signal) -> Result<Option<bool>, RefusedVariable> {
        let name = format!("OTEL_{signal}_EXPORTER");
        match self.word(&name).as_deref() {
            None => Ok(None),
            Some("otlp") => Ok(Some(true)),
            Some("none") => Ok(Some(false)),
            Some(other) => Err(refused(&name, format!("`{other}` is not supported; write otlp or none"))),
        }
    }

    fn collector(&self, signal: Signal, configured: Option<&str>) -> Result<Collector, RefusedVariable> {
        if let Some((name, protocol)) = self.option(signal, "PROTOCOL")
            && !protocol.eq_ignore_ascii_case("http/protobuf")
        {
            let way_out = match configured {
                Some(_) => format!("as OTEL_EXPORTER_OTLP_{signal}_PROTOCOL if others need this variable"),
                None => format!("or set OTEL_{signal}_EXPORTER=none"),
            };
            let why = format!(
                "`{protocol}` is not supported; use http/protobuf with the collector's HTTP port, usually 4318, \
                 {way_out}"
            );
            return Err(refused(name, why));
        }
        if let Some((name, _)) = self.option(signal, "CERTIFICATE") {
            return Err(refused(name, "it is not supported; name that file in tls.trust instead"));
        }
        if let Some((name, _)) =
            self.option(signal, "CLIENT_KEY").or(self.option(signal, "CLIENT_CERTIFICATE"))
        {
            return Err(refused(
                name,
                "client certificates are not supported; send through a local collector",
            ));
        }
        let timeout = match self.option(signal, "TIMEOUT") {
            Some((name, text)) => match text.parse::<u32>() {
                Ok(millis @ 1..) => Duration::from_millis(millis.into()),
                _ => return Err(refused(name, "write a whole number of milliseconds, above 0")),
            },
            None => DEFAULT_TIMEOUT,
        };
        let gzip = match self.option(signal, "COMPRESSION") {
            Some((_, text)) if text.eq_ignore_ascii_case("gzip") => true,
            Some((name, text)) if !text.eq_ignore_ascii_case("none") => {
                return Err(refused(name, format!("`{text}` is not supported; write gzip or none")));
            }
            _ => false,
        };
        let url = configured.map_or_else(|| self.url(signal), |url| Ok(url.to_owned()))?;
        Ok(Collector { url, headers: self.headers(signal)?, timeout, gzip })
    }

    /// The common endpoint is a base, and a signal's own is the whole URL.
    fn url(&self, signal: Signal) -> Result<String, RefusedVariable> {
        let common = "OTEL_EXPORTER_OTLP_ENDPOINT";
        let (name, text) = self.option(signal, "ENDPOINT").unwrap_or((common, DEFAULT_ENDPOINT));
        let is_plain_http = |uri: Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        };
        if !text.parse().is_ok_and(is_plain_http) {
            return Err(refused(name, "write a URL like http://collector:4318, without a password"));
        }
        let path = signal.to_string().to_lowercase();
        Ok(if name == common { format!("{}/v1/{path}", text.trim_end_matches('/')) } else { text.to_owned() })
    }

    /// The values are often secrets, so no message repeats one.
    fn headers(&self, signal: Signal) -> Result<HeaderMap, RefusedVariable> {
        let Some((name, text)) = self.option(signal, "HEADERS") else { return Ok(HeaderMap::new()) };
        let header = |pair: &str| {
            let (key, value) = pair.split_once('=')?;
            let mut value =
                HeaderValue::from_bytes(&Vec::from_iter(percent_decode_str(value.trim()))).ok()?;
            value.set_sensitive(true);
            Some((key.trim().parse::<HeaderName>().ok()?, value))
        };
        let headers: Option<HeaderMap> = text.split_terminator(',').map(header).collect();
        headers.ok_or_else(|| {
            refused(name, "write name=value pairs between commas, with percent-encoded values")
        })
    }

    fn check_tracing(&self) -> Result<(), RefusedVariable> {
        let (sampler, ratio, propagators) =
            ("OTEL_TRACES_SAMPLER", "OTEL_TRACES_SAMPLER_ARG", "OTEL_PROPAGATORS");
        if let Some(chosen) = self.0.get(sampler) {
            if !SAMPLERS.contains(&chosen.as_str()) {
                return Err(refused(sampler, format!("write one of {}", SAMPLERS.join(", "))));
            }
            let is_share = |text: &String| text.parse().is_ok_and(|share: f64| (0.0..=1.0).contains(&share));
            if chosen.ends_with("ratio") && !self.0.get(ratio).is_none_or(is_share) {
                return Err(refused(ratio, "write a number from 0 to 1"));
            }
        }
        if let Some(list) = self.word(propagators) {
            let mut others = list.split(',').map(str::trim).filter(|name| *name != "baggage").peekable();
            if others.peek().is_none() || others.any(|name| name != "tracecontext") {
                return Err(refused(propagators, "only tracecontext is supported, with or without baggage"));
            }
        }
        let is_bad_count = |name: &&&str| self.0.get(**name).is_some_and(|text| text.parse::<u32>().is_err());
        COUNTS_OF_THE_SDK
            .iter()
            .find(is_bad_count)
            .map_or(Ok(()), |name| Err(refused(name, "write a whole number")))
    }

    /// Returns the name and the value of an exporter's option. A signal's own variable comes before the common one.
    fn option(&self, signal: Signal, option: &str) -> Option<(&str, &str)> {
        let names = [format!("OTEL_EXPORTER_OTLP_{signal}_{option}"), format!("OTEL_EXPORTER_OTLP_{option}")];
        let (name, value) = names.iter().find_map(|name| self.0.get_key_value(name))?;
        Some((name, value))
    }

    /// Returns a value in which case does not matter.
    fn word(&self, name: &str) -> Option<String> {
        Some(self.0.get(name)?.trim().to_lowercase())
    }
}

fn is_followed(name: &str) -> bool {
    let option = name.strip_prefix("OTEL_EXPORTER_OTLP_");
    let option = option.map(|rest| rest.trim_start_matches("TRACES_").trim_start_matches("LOGS_"));
    option.is_some_and(|option| EXPORTER_OPTIONS.contains(&option))
        || FOLLOWED.contains(&name)
        || COUNTS_OF_THE_SDK.contains(&name)
}

fn refused(name: &str, why: impl Into<String>) -> RefusedVariable {
    RefusedVariable { name: name.into(), why: why.into() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::config::tests::parse;

    /// `E_` stands for the exporters' prefix.
    fn collectors(config: &str, variables: &str) -> Result<Collectors, RefusedVariable> {
        let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        let name = |short: &str| match short.strip_prefix("E_") {
            Some(option) => format!("OTEL_EXPORTER_OTLP_{option}"),
            None => format!("OTEL_{short}"),
        };
        Variables::from_iter(pairs.map(|(short, value)| (name(short), value.into())))
            .collectors(&parse(config).unwrap())
    }

    #[test]
    fn each_signal_goes_where_the_configuration_or_the_variables_say() {
        let both = "traces.endpoint = 'http://file:1'\naudit.otlp = 'http://file:1'";
        for (config, variables, traces, logs) in [
            ("", "", "", ""),
            ("", "E_ENDPOINT= E_PROTOCOL=grpc", "", ""),
            ("[traces]", "", "http://localhost:4318/v1/traces", ""),
            ("", "E_ENDPOINT=http://c:1/otlp/", "http://c:1/otlp/v1/traces", ""),
            ("", "E_ENDPOINT=http://c:1 LOGS_EXPORTER=OTLP", "http://c:1/v1/traces", "http://c:1/v1/logs"),
            ("", "E_ENDPOINT=http://c:1 E_TRACES_ENDPOINT=https://t/in", "https://t/in", ""),
            ("", "E_LOGS_ENDPOINT=http://l/in", "", "http://l/in"),
            ("", "E_LOGS_ENDPOINT=http://l/in LOGS_EXPORTER=none", "", ""),
            ("", "E_ENDPOINT=http://c:1 E_PROTOCOL=grpc TRACES_EXPORTER=none", "", ""),
            ("", "E_ENDPOINT=http://c:1 LOGS_EXPORTER=console SDK_DISABLED=true", "", ""),
            (both, "E_ENDPOINT=http://c:1", "http://file:1/v1/traces", "http://file:1/v1/logs"),
            (both, "SDK_DISABLED=TRUE", "", "http://file:1/v1/logs"),
        ] {
            let found = collectors(config, variables).unwrap();
            let urls = [found.traces, found.logs].map(|it| it.map(|it| it.url).unwrap_or_default());
            assert_eq!(urls, [traces, logs], "{config} with {variables}");
        }
    }

    #[test]
    fn a_signals_own_options_come_before_the_common_ones() {
        let variables = "LOGS_EXPORTER=otlp E_HEADERS=a=1,b=x%20y= E_LOGS_HEADERS=c=2 E_TIMEOUT=300 \
                         E_TRACES_TIMEOUT=20 E_LOGS_COMPRESSION=gzip";
        let found = collectors("[traces]", variables).unwrap();
        let (traces, logs) = (found.traces.unwrap(), found.logs.unwrap());
        assert_eq!((traces.headers.len(), traces.timeout.as_millis(), traces.gzip), (2, 20, false));
        assert_eq!((logs.headers.len(), logs.timeout.as_millis(), logs.gzip), (1, 300, true));
        assert_eq!((&traces.headers["b"], found.warnings.len()), (&HeaderValue::from_static("x y="), 0));
    }

    #[test]
    fn what_is_not_followed_is_named_and_no_secret_is_repeated() {
        for variables in [
            "E_PROTOCOL=grpc",
            "E_TRACES_PROTOCOL=http/json",
            "E_ENDPOINT=collector:4318",
            "E_ENDPOINT=http://me:canary@collector",
            "E_HEADERS=canary",
            "E_TIMEOUT=10s",
            "E_COMPRESSION=zstd",
            "E_CERTIFICATE=ca.pem",
            "E_CLIENT_KEY=key.pem",
            "TRACES_EXPORTER=zipkin",
            "TRACES_SAMPLER=xray",
            "TRACES_SAMPLER_ARG=10% TRACES_SAMPLER=traceidratio",
            "PROPAGATORS=tracecontext,b3",
            "PROPAGATORS=baggage",
            "BSP_SCHEDULE_DELAY=1s",
            "CONFIG_FILE=otel.yaml",
        ] {
            let error = collectors("[traces]", variables).err().unwrap().to_string();
            let name = variables.split('=').next().unwrap().trim_start_matches("E_");
            assert!(error.contains(&format!("_{name}: ")) && !error.contains("canary"), "{error}");
        }
        let warnings = collectors("[traces]", "METRICS_EXPORTER=otlp PROPAGATORS=baggage,tracecontext")
            .unwrap()
            .warnings;
        assert_eq!(warnings, ["OTEL_METRICS_EXPORTER is not supported, and has no effect"]);
    }
}
