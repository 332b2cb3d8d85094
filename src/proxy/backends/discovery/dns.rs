//! Follows a DNS name with many addresses, such as a headless Service's or a Compose service's.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::lookup_host;

use super::{MemberPublisher, PoolMember};

/// The system's resolver does not reveal how long an answer holds.
const RESOLVE_EVERY: Duration = Duration::from_secs(1);

/// A headless Service without pods has no name. So many such answers in a row are not a resolver's hiccup.
const GONE_AFTER: u32 = 30;
/// These are the words of glibc and musl. The error has no other sign of its kind.
const NO_SUCH_NAME: [&str; 4] = ["not known", "No address", "does not resolve", "no usable address"];

pub async fn follow(name: String, port: u16, publisher: MemberPublisher) {
    let mut not_found_in_a_row = 0_u32;
    loop {
        // The resolver has deadlines of its own. One of ours would leave a thread behind each time.
        let answer = lookup_host((&*name, port)).await.map_err(|error| error.to_string());
        let is_not_found =
            answer.as_ref().is_err_and(|why| NO_SUCH_NAME.iter().any(|words| why.contains(words)));
        not_found_in_a_row = if is_not_found { not_found_in_a_row.saturating_add(1) } else { 0 };
        match answer {
            Ok(addresses) => publisher.publish(Some(members(addresses.collect())), None),
            Err(_) if not_found_in_a_row >= GONE_AFTER => publisher.publish(Some(Vec::new()), None),
            Err(why) => publisher.publish(None, Some(why)),
        }
        tokio::time::sleep(RESOLVE_EVERY).await;
    }
}

/// Returns the IPv4 addresses if there are any, and otherwise the IPv6 ones. With both, each engine would be listed
/// twice.
fn members(addresses: BTreeSet<SocketAddr>) -> Vec<PoolMember> {
    let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
    let kept = addresses.iter().filter(|address| address.is_ipv4() == has_v4);
    kept.filter_map(|address| Some(PoolMember::at(&address.to_string().parse().ok()?))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_address_of_one_family_is_a_backend() {
        let names = |addresses: &str| {
            let members =
                super::members(addresses.split(' ').map(|address| address.parse().unwrap()).collect());
            members.into_iter().map(|member| member.name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(
            names("10.0.0.2:81 [fd00::1]:81 10.0.0.1:81 10.0.0.2:81"),
            "http://10.0.0.1:81 http://10.0.0.2:81"
        );
        assert_eq!(names("[fd00::1]:81"), "http://[fd00::1]:81");
    }
}
