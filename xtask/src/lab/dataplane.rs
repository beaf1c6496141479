//! What translates ClusterIPs on a control-plane node.

use std::{net::SocketAddr, path::Path};

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::json;

use super::{
    Daemon, Family, Node,
    balancer::{Balancer, Frontend},
    command,
    network::POD_RANGES,
};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum Dataplane {
    Iptables,
    Nftables,
    /// kube-proxy's IPVS mode, on a kernel that has it.
    Ipvs,
    /// The stand-in socket load balancer. It follows no API: only [`Agent::converge`] moves it.
    Balancer,
    /// Nothing translates.
    #[default]
    None,
}

/// What a dataplane should do with one port of a Service.
pub struct Route {
    /// `namespace/name`.
    pub service: String,
    pub frontend: SocketAddr,
    pub backends: Vec<SocketAddr>,
}

/// A dataplane at work on one node.
pub(super) enum Agent {
    None,
    KubeProxy(Dataplane, Daemon),
    Balancer { _attached: Box<Balancer> },
}

impl Agent {
    pub fn start(dataplane: Dataplane, node: &Node, kubeconfig: &Path) -> Result<Self> {
        let mode = match dataplane {
            Dataplane::None => return Ok(Self::None),
            Dataplane::Balancer => {
                let _attached = Box::new(Balancer::start(node)?);
                return Ok(Self::Balancer { _attached });
            }
            Dataplane::Ipvs => "ipvs",
            Dataplane::Iptables => "iptables",
            Dataplane::Nftables => "nftables",
        };
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": kubeconfig},
            "clusterCIDR": POD_RANGES.join(","),
            "mode": mode,
            mode: {"minSyncPeriod": "10ms"},
            // The size of the conntrack table is the whole machine's setting.
            "conntrack": {"maxPerCore": 0},
            "oomScoreAdj": 0,
        });
        let config = node.write("kube-proxy.json", config.to_string())?;
        let daemon = node.daemon(
            "kube-proxy",
            command("kube-proxy").arg("--config").arg(config),
        )?;
        Ok(Self::KubeProxy(dataplane, daemon))
    }

    /// Returns once the node translates as `route` says. The API must say the same already.
    pub fn converge(&mut self, node: &Node, route: &Route) -> Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Balancer { .. } => Frontend::follow(node, route),
            Self::KubeProxy(dataplane, daemon) => {
                daemon.signal(Signal::SIGCONT)?;
                let programmed = match dataplane {
                    Dataplane::Nftables => in_nftables,
                    Dataplane::Ipvs => in_ipvs,
                    _ => in_iptables,
                };
                let what = format!("kube-proxy to program {}", route.service);
                daemon.until(&what, || programmed(node, route))
            }
        }
    }

    /// Ends it, and takes its rules off the node.
    pub fn remove(self, node: &Node) -> Result<()> {
        if let Self::KubeProxy(dataplane, daemon) = self {
            drop(daemon);
            if dataplane == Dataplane::Ipvs {
                node.sh("ipvsadm --clear; ip link del kube-ipvs0")?;
            }
            node.sh(
                "for program in iptables ip6tables; do for table in filter nat mangle; do
                         $program -t $table --flush; $program -t $table --delete-chain
                     done; done
                     nft flush ruleset",
            )?;
        }
        Ok(())
    }

    /// Keeps it from following the API, or lets it again.
    pub fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        match self {
            Self::None | Self::Balancer { .. } => Ok(()),
            Self::KubeProxy(_, daemon) => daemon.signal(if frozen {
                Signal::SIGSTOP
            } else {
                Signal::SIGCONT
            }),
        }
    }
}

fn in_iptables(node: &Node, route: &Route) -> Result<bool> {
    let (ip, port) = (route.frontend.ip(), route.frontend.port());
    let rules = node.run(&mut command(format!("{}-save", Family::of(ip).iptables())))?;
    let Some(entry) = rules.lines().find(|rule| {
        rule.starts_with(&format!("-A KUBE-SERVICES -d {ip}/"))
            && rule.contains(&format!("--dport {port} "))
    }) else {
        return Ok(false);
    };
    let Some((_, chain)) = entry.split_once("-j KUBE-SVC-") else {
        return Ok(route.backends.is_empty());
    };
    let prefix = format!("-A KUBE-SVC-{chain} ");
    let picks = rules
        .lines()
        .filter(|rule| rule.starts_with(&prefix) && rule.contains("-j KUBE-SEP-"));
    Ok(one_each(picks, route, |backend| format!("-> {backend}\"")))
}

fn in_nftables(node: &Node, route: &Route) -> Result<bool> {
    let (ip, port) = (route.frontend.ip(), route.frontend.port());
    let table = format!("table {} kube-proxy", Family::of(ip).pick(["ip", "ip6"]));
    let rules = node.sh(&format!("nft list {table} || true"))?;
    let Some((_, entry)) = rules.split_once(&format!("{ip} . tcp . {port} ")) else {
        return Ok(false);
    };
    let Some(chain) = entry.strip_prefix(": goto service-") else {
        return Ok(route.backends.is_empty());
    };
    let chain = chain.split([',', ' ', '\n']).next().unwrap_or_default();
    let body = rules
        .split_once(&format!("chain service-{chain} {{"))
        .unwrap_or_default()
        .1;
    let body = body.split_once("\n\t}").unwrap_or_default().0;
    Ok(one_each(
        body.split("goto endpoint-").skip(1),
        route,
        |backend| {
            format!(
                "__{}/{}",
                backend.ip().to_string().replace(':', "."),
                backend.port()
            )
        },
    ))
}

fn in_ipvs(node: &Node, route: &Route) -> Result<bool> {
    let table = node.sh("ipvsadm --save --numeric")?;
    let prefix = format!("-a -t {} ", route.frontend);
    // A real server of weight 0 is being drained.
    let picks: Vec<_> = table
        .lines()
        .filter(|it| it.starts_with(&prefix) && !it.ends_with("-w 0"))
        .collect();
    if route.backends.is_empty() {
        return Ok(picks.is_empty());
    }
    Ok(one_each(picks.into_iter(), route, |backend| {
        format!("-r {backend} ")
    }))
}

/// Whether `picks` mention the route's backends, and nothing else.
fn one_each<'a>(
    picks: impl Iterator<Item = &'a str>,
    route: &Route,
    spell: impl Fn(&SocketAddr) -> String,
) -> bool {
    let picks: Vec<_> = picks.collect();
    let listed = |backend| picks.iter().any(|pick| pick.contains(&spell(backend)));
    !picks.is_empty() && picks.len() == route.backends.len() && route.backends.iter().all(listed)
}
