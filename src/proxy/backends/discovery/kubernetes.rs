//! Follows a Kubernetes Service by watching its EndpointSlices.

use std::collections::BTreeMap;
use std::error::Error;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::time::{sleep, timeout};

use super::{MemberPublisher, PoolMember};
use crate::core::config::{Port, Service};
use crate::proxy::net::root_cause;

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The deadline for a connection, and for the list.
const API_DEADLINE: Duration = Duration::from_secs(5);
/// A watch that says nothing is renewed after so many seconds, so that a dead connection shows.
const WATCH_SECONDS: u32 = 30;

type SlicesByName = BTreeMap<String, EndpointSlice>;

pub async fn follow(service: Service, publisher: MemberPublisher) {
    let mut last_error = None;
    loop {
        let ended = watch(&service, &publisher, &mut last_error).await;
        if let Err(why) = ended {
            last_error = Some(why);
            publisher.publish(None, last_error.clone());
        }
        sleep(RETRY_AFTER).await;
    }
}

/// Lists, and then watches until something fails. kube would resume by itself, but without a sign that it has.
async fn watch(
    service: &Service,
    publisher: &MemberPublisher,
    last_error: &mut Option<String>,
) -> Result<(), String> {
    let (api, namespace) = connect(service).await?;
    let selector = format!("kubernetes.io/service-name={}", service.name);
    let mut events =
        pin!(watcher::watcher(api, watcher::Config::default().labels(&selector).timeout(WATCH_SECONDS)));
    let mut slices = SlicesByName::new();
    let mut is_listed = false;
    loop {
        let event = match (is_listed, &last_error) {
            (false, _) => timeout(API_DEADLINE, events.next())
                .await
                .map_err(|_| format!("the API server gave no list within {API_DEADLINE:?}"))?,
            // A list alone does not show that we may watch.
            (true, Some(_)) => timeout(RETRY_AFTER, events.next()).await.unwrap_or(Some(Ok(Event::InitDone))),
            (true, None) => events.next().await,
        };
        match event {
            Some(Ok(Event::InitApply(slice))) => {
                slices.insert(slice.name_any(), slice);
            }
            Some(Ok(Event::Apply(slice))) => {
                slices.insert(slice.name_any(), slice);
                *last_error = None;
            }
            Some(Ok(Event::Delete(slice))) => {
                slices.remove(&slice.name_any());
            }
            Some(Ok(Event::Init)) => {
                slices.clear();
                is_listed = false;
            }
            Some(Ok(Event::InitDone)) if is_listed => *last_error = None,
            Some(Ok(Event::InitDone)) => is_listed = true,
            // Our version is too old to go on from, which is routine.
            Some(Err(watcher::Error::WatchError(status))) if status.code == 410 => {}
            Some(Err(error)) => return Err(describe_error(&error, &namespace)),
            None => return Ok(()),
        }
        if is_listed {
            match members(slices.values(), service.port.as_ref()) {
                Ok(members) => publisher.publish(Some(members), last_error.clone()),
                Err(why) => publisher.publish(None, Some(why)),
            }
        }
    }
}

async fn connect(service: &Service) -> Result<(Api<EndpointSlice>, String), String> {
    let mut config = kube::Config::infer().await.map_err(|error| {
        format!(
            "found no cluster ({}); run in a pod with a service account's token, or set KUBECONFIG",
            root_cause(&error)
        )
    })?;
    config.connect_timeout = Some(API_DEADLINE);
    config.default_retry = false;
    let namespace = service.namespace.clone().unwrap_or(config.default_namespace.clone());
    let client = Client::try_from(config)
        .map_err(|error| format!("the cluster's settings are of no use: {}", root_cause(&error)))?;
    Ok((Api::namespaced(client, &namespace), namespace))
}

fn describe_error(error: &watcher::Error, namespace: &str) -> String {
    let mut causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<Box<kube::core::Status>>()) {
        Some(status) if status.code == 403 => format!(
            "its service account needs a Role in namespace {namespace} with list and watch on endpointslices in discovery.k8s.io"
        ),
        Some(status) => format!("the API server answers {}: {:.200}", status.code, status.message),
        None => format!("the API server cannot be reached ({})", root_cause(error)),
    }
}

/// Returns the ready endpoints. If there are none, it returns those that terminate and still serve, as kube-proxy does.
fn members<'s>(
    slices: impl Iterator<Item = &'s EndpointSlice>,
    port: Option<&Port>,
) -> Result<Vec<PoolMember>, String> {
    let mut slices = Vec::from_iter(slices.filter(|slice| !slice.endpoints.is_empty()));
    // A pod with two families is in two slices, and the last one counts.
    slices.sort_by_key(|slice| slice.address_type == "IPv4");
    let mut ready = BTreeMap::new();
    let mut terminating = BTreeMap::new();
    let ports = Vec::from_iter(slices.iter().map(|slice| port_of(slice, port)));
    // While a Service's ports change, some of its slices lack the one that we want.
    if ports.iter().all(Result::is_err)
        && let Some(Err(why)) = ports.first()
    {
        return Err(why.clone());
    }
    for (slice, port) in slices.iter().zip(ports) {
        let Ok(port) = port else { continue };
        for endpoint in &slice.endpoints {
            let Some(member) = member(endpoint, port) else { continue };
            let conditions = endpoint.conditions.clone().unwrap_or_default();
            // The API says that a missing `ready` or `serving` means true.
            if conditions.terminating == Some(true) {
                if conditions.serving.unwrap_or(true) {
                    terminating.insert(member.name.clone(), member);
                }
            } else if conditions.ready.unwrap_or(true) {
                ready.insert(member.name.clone(), member);
            }
        }
    }
    let chosen = if ready.is_empty() { terminating } else { ready };
    Ok(chosen.into_values().collect())
}

fn port_of(slice: &EndpointSlice, wanted: Option<&Port>) -> Result<u16, String> {
    let ports = slice.ports.as_deref().unwrap_or_default();
    let port = match (wanted, ports) {
        (Some(&Port::Number(number)), _) => return Ok(number),
        (Some(Port::Name(name)), _) => ports.iter().find(|port| port.name.as_ref() == Some(name)),
        (None, [only]) => Some(only),
        (None, _) => None,
    };
    port.and_then(|port| port.port?.try_into().ok()).ok_or_else(|| {
        let named = ports.iter().map(|port| {
            format!("{:?} ({})", port.name.as_deref().unwrap_or_default(), port.port.unwrap_or(0))
        });
        format!("set `port` to one of its ports: {}", Vec::from_iter(named).join(", "))
    })
}

fn member(endpoint: &Endpoint, port: u16) -> Option<PoolMember> {
    let address = endpoint.addresses.first()?;
    let url = if address.contains(':') { format!("[{address}]:{port}") } else { format!("{address}:{port}") };
    let unnamed = PoolMember::at(&url.parse().ok()?);
    let pod = endpoint.target_ref.as_ref().and_then(|target| target.name.clone());
    let is_plain = |name: &String| name.len() <= 253 && name.bytes().all(|byte| byte.is_ascii_graphic());
    Some(PoolMember { name: pod.filter(is_plain).unwrap_or(unnamed.name), url: unnamed.url })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn slice(family: &str, ports: Value, endpoints: &[(&str, &str, Value)]) -> EndpointSlice {
        let endpoints = endpoints.iter().map(|(pod, address, conditions)| {
            json!({"addresses": [address], "conditions": conditions, "targetRef": {"name": pod}})
        });
        serde_json::from_value(
            json!({"addressType": family, "ports": ports, "endpoints": Vec::from_iter(endpoints)}),
        )
        .unwrap()
    }

    fn found(slices: &[EndpointSlice], port: Option<Port>) -> String {
        let describe = |member: &PoolMember| format!("{}={}", member.name, member.url);
        members(slices.iter(), port.as_ref())
            .map_or_else(|why| why, |members| Vec::from_iter(members.iter().map(describe)).join(" "))
    }

    #[test]
    fn ready_pods_count_once_and_terminating_ones_only_if_there_is_no_other() {
        let port = json!([{"port": 81}]);
        let leaving = json!({"ready": false, "serving": true, "terminating": true});
        let others = slice(
            "IPv4",
            port.clone(),
            &[
                ("b", "10.0.0.2", leaving),
                ("c", "10.0.0.3", json!({"ready": false})),
                ("d", "10.0.0.4", json!({"ready": false, "serving": false, "terminating": true})),
            ],
        );
        let v4 = slice("IPv4", port.clone(), &[("a", "10.0.0.1", json!({}))]);
        let v6 = slice("IPv6", port, &[("a", "fd00::1", json!({"ready": true}))]);
        assert_eq!(found(&[v4, others.clone(), v6.clone()], None), "a=http://10.0.0.1:81");
        assert_eq!(found(&[v6], None), "a=http://[fd00::1]:81");
        assert_eq!(found(&[others], None), "b=http://10.0.0.2:81");
        let unsaid = ("e", "10.0.0.5", json!({"ready": false, "terminating": true}));
        assert_eq!(found(&[slice("IPv4", json!([{"port": 81}]), &[unsaid])], None), "e=http://10.0.0.5:81");
    }

    #[test]
    fn of_several_ports_one_must_be_chosen() {
        let ports = json!([{"name": "http", "port": 81}, {"name": "metrics", "port": 82}]);
        // As the API server gives that of a Service without pods.
        let empty =
            serde_json::from_value(json!({"addressType": "IPv4", "endpoints": null, "ports": null})).unwrap();
        let slices = [slice("IPv4", ports, &[("a", "10.0.0.1", json!({}))]), empty];
        assert_eq!(found(&slices, Some(Port::Name("metrics".into()))), "a=http://10.0.0.1:82");
        assert_eq!(found(&slices, Some(Port::Number(9))), "a=http://10.0.0.1:9");
        for wanted in [None, Some(Port::Name("web".into()))] {
            assert_eq!(
                found(&slices, wanted),
                r#"set `port` to one of its ports: "http" (81), "metrics" (82)"#
            );
        }
    }
}
