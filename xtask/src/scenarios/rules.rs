//! netfilter: the finding names the table, chain and rule, after the rule is gone.

use std::{fmt::Write, fs, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{
    Scenario,
    incident::{IMPATIENT, Incident},
    misroute::{kubelet, kubelet_answered, node_as_endpoint},
    timing::during,
};
use crate::{
    lab::{Behaviour, Dataplane, Family, Fault, Host, KUBELET_PORT, Lab, Server, Spec, Webhook},
    tools::CNI_PLUGINS,
    wait,
};

pub fn scenarios() -> Vec<Scenario> {
    let native = |name: &str, family| Scenario::new(name, move |lab| native_dnat(lab, family));
    vec![
        Scenario::new("rule-iptables-dnat", iptables_dnat),
        Scenario::new("rule-redirect", redirect),
        native("rule-native-dnat", Family::V4).under(Dataplane::Nftables),
        native("rule-native-dnat-ipv6", Family::V6).full_only(),
        Scenario::new("rule-native-reject", native_reject).under(Dataplane::Nftables),
        Scenario::new("rule-host-port", host_port),
        Scenario::new("rule-legacy", legacy),
        Scenario::new("rule-legacy-alone", legacy_alone)
            .under(Dataplane::None)
            .full_only(),
        Scenario::new("rule-kube-proxy", kube_proxy),
        Scenario::new("rule-kube-proxy-nftables", kube_proxy).under(Dataplane::Nftables),
        Scenario::new("rule-healed-at-once", healed_at_once),
        Scenario::new("old-conntrack-entry", old_conntrack_entry),
        Scenario::new("fifty-thousand-rules", fifty_thousand_rules).full_only(),
    ]
}

/// A table with the given contents, such as `ip mesh`.
pub fn stage_table(host: &Host, table: &str, contents: &str) -> Result<Fault> {
    let file = host.write("staged.nft", format!("table {table} {{\n{contents}\n}}\n"))?;
    host.stage(
        &format!("nft -f {}", file.display()),
        &format!("nft delete table {table}"),
    )
}

/// A server with a certificate for `name`, as if from some other workload.
pub fn stranger(lab: &Lab, name: &str, port: u16) -> Result<Server> {
    Ok(Server {
        port,
        identity: Some(lab.cluster.ca.server(&[name])?),
        behaviour: Behaviour::Answer,
    })
}

fn iptables_dnat(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let (service, target) = (
        incident.webhook.cluster_ip,
        kubelet(&lab.worker, Family::V4),
    );
    let (fault, added) = during(|| {
        lab.cp().stage(
            &format!(
                "iptables -t nat -N SHORTCUT
                 iptables -t nat -A SHORTCUT -d {service} -p tcp -m comment --comment left-over -j DNAT --to {target}
                 iptables -t nat -I OUTPUT -j SHORTCUT"
            ),
            "iptables -t nat -D OUTPUT -j SHORTCUT; iptables -t nat -F SHORTCUT; iptables -t nat -X SHORTCUT",
        )
    })?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("foreign-rewrite", |finding| {
        finding.proven()?.mentions("ip nat")?.mentions("SHORTCUT")?;
        finding.mentions(format!("dnat to {target} comment \"left-over\""))?;
        added.dates(finding.mentions("iptables")?, "the rule's addition")
    })
}

fn redirect(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let service = incident.webhook.cluster_ip;
    let rule = format!("OUTPUT -d {service} -p tcp -j REDIRECT --to-ports {KUBELET_PORT}");
    let fault = lab.cp().stage_rule(Family::V4, "nat", &rule)?;
    incident.fails_with(&kubelet_answered(lab.cp(), &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("foreign-rewrite", |finding| {
        finding
            .proven()?
            .mentions("OUTPUT")?
            .mentions(format!("redirect to :{KUBELET_PORT}"))
    })
}

/// A verdict map in a table of its own, ahead of kube-proxy's.
fn native_dnat(lab: &Lab, family: Family) -> Result<()> {
    let mut incident = Incident::begin(
        lab,
        Spec {
            family,
            ..Spec::DEFAULT
        },
    )?;
    let (service, target) = (incident.webhook.cluster_ip, kubelet(&lab.worker, family));
    let ip = family.pick(["ip", "ip6"]);
    let contents = format!(
        "chain divert {{ meta l4proto tcp dnat {ip} to {target}; }}
         chain outbound {{
             type nat hook output priority -150
             {ip} daddr . tcp dport vmap {{ {service} . 443 : goto divert }}
         }}"
    );
    let fault = stage_table(lab.cp(), "inet mesh", &contents)?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("foreign-rewrite", |finding| {
        finding
            .proven()?
            .mentions("inet mesh")?
            .mentions("divert")?;
        finding
            .mentions(format!("dnat to {target}"))?
            .mentions("nft")
    })
}

/// The filter sees the pod's address, after kube-proxy has translated.
fn native_reject(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, IMPATIENT)?;
    let pod = incident.webhook.pod_ip();
    let contents = format!(
        "set blocked {{ type ipv4_addr; flags interval; elements = {{ {pod} }}; }}
         chain egress {{ type filter hook output priority 0; ip daddr @blocked reject; }}"
    );
    let fault = stage_table(lab.cp(), "inet firewall", &contents)?;
    incident.fails_with("connection refused")?;
    fault.heal()?;
    incident.end()?.blames("dropped", |finding| {
        finding
            .proven()?
            .mentions("inet firewall")?
            .mentions("egress")?;
        finding.mentions("ip daddr @blocked reject")
    })
}

/// The real portmap plugin gives a hostNetwork webhook's port to another pod.
fn host_port(lab: &Lab) -> Result<()> {
    let spec = Spec {
        host_network: true,
        port: 9443,
        ..Spec::DEFAULT
    };
    let webhook = Webhook::install(lab, spec)?;
    let twin = Webhook::install(
        lab,
        Spec {
            name: "twin",
            port: 9444,
            ..spec
        },
    )?;
    let (recorder, mut worker) = (lab.record()?, lab.record_on(&lab.worker, &[])?);
    let mut incident = Incident {
        recorder,
        webhook,
        twin,
    };
    let other = lab.pod(&lab.worker, "shop", "frontend")?;
    other.serve(&stranger(lab, "shop.example.com", 8443)?)?;
    let config = json!({
        "cniVersion": "0.4.0", "name": "lab", "type": "portmap",
        "runtimeConfig": {"portMappings": [{"hostPort": 9443, "containerPort": 8443, "protocol": "tcp"}]},
        "prevResult": {
            "cniVersion": "0.4.0",
            "interfaces": [{"name": "eth0", "sandbox": "/proc/self/ns/net"}],
            "ips": [{"version": "4", "interface": 0, "address": format!("{}/24", other.addresses.v4)}],
        },
    });
    let config = lab.worker.write("portmap.json", config.to_string())?;
    let portmap = |verb| {
        format!(
            "CNI_COMMAND={verb} CNI_CONTAINERID=frontend CNI_NETNS=/run/netns/frontend CNI_IFNAME=eth0 \
             CNI_PATH={CNI_PLUGINS} {CNI_PLUGINS}/portmap < {}",
            config.display()
        )
    };
    let fault = lab.worker.stage(&portmap("ADD"), &portmap("DEL"))?;
    worker.sees("dataplane", other.address(Family::V4, 8443))?;
    incident.fails_with("certificate is valid for shop.example.com")?;
    fault.heal()?;
    let ended = incident.end()?;
    let verdict = ended.trace.explain_beside(&[worker.stop()?])?;
    let finding = ended.only_failure(&verdict, "foreign-rewrite")?.proven()?;
    finding.has("culprit_node", "worker")?.mentions("CNI-DN-")?;
    finding
        .mentions(format!("dnat to {}", other.address(Family::V4, 8443)))
        .map(drop)
}

fn legacy(lab: &Lab) -> Result<()> {
    // Its table cannot be removed, and runs ahead of the NAT chains that are there now.
    lab.spoil();
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let (service, target) = (
        incident.webhook.cluster_ip,
        kubelet(&lab.worker, Family::V4),
    );
    let rule = format!("OUTPUT -d {service} -p tcp -j DNAT --to {target}");
    let legacy = |verb| format!("iptables-legacy -t nat {verb} {rule}");
    let fault = lab.cp().stage(&legacy("-I"), &legacy("-D"))?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("foreign-rewrite", |finding| {
        finding
            .likely()?
            .mentions("iptables-legacy")?
            .mentions(target)
    })
}

/// The only translation is in iptables-legacy, and was never seen to be right. It may as well be
/// kube-proxy's, stale since before the recording.
fn legacy_alone(lab: &Lab) -> Result<()> {
    lab.spoil();
    let webhook = Webhook::prepare(lab, &lab.worker, Spec::DEFAULT)?;
    let (service, target) = (webhook.cluster_ip, kubelet(&lab.worker, Family::V4));
    lab.cp().sh(&format!(
        "iptables-legacy -t nat -I OUTPUT -d {service} -p tcp -j DNAT --to {target}"
    ))?;
    lab.apply(&webhook.service_object())?;
    webhook.publish(&[webhook.endpoint()])?;
    lab.apply(&webhook.configuration())?;
    let mut recorder = lab.record()?;
    webhook.fails_with(&kubelet_answered(&lab.worker, &webhook))?;
    recorder.settle()?;
    let verdict = recorder.stop()?.explain()?;
    verdict
        .failure("undetermined")?
        .mentions("iptables-legacy")
        .map(drop)
}

/// Names kube-proxy's own outdated rule, and the three moments of its lag.
fn kube_proxy(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let webhook = &incident.webhook;
    let ((), last_changed) = during(|| webhook.route(&[node_as_endpoint(webhook)]))?;
    lab.freeze_dataplane()?;
    let target = kubelet(&lab.worker, Family::V4);
    let chain = chain_of(lab, target)?;
    wait::pause(Duration::from_secs(1))?;
    let ((), api_changed) = during(|| webhook.publish(&[webhook.endpoint()]))?;
    incident.recorder.settle()?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    let ((), caught_up) = during(|| incident.webhook.route(&[incident.webhook.endpoint()]))?;
    incident.recorder.settle()?;
    incident.end()?.blames("stale-dataplane", |finding| {
        finding
            .proven()?
            .mentions(chain)?
            .mentions(format!("dnat to {target}"))?;
        last_changed.dates(finding, "the dataplane's last change")?;
        api_changed.dates(finding, "the API's change")?;
        caught_up.dates(finding, "the dataplane's catching up")
    })
}

/// The chain that translates to `target`. nft cannot be asked about iptables' rules: it prints the
/// targets of only one address family, whichever it lists first.
fn chain_of(lab: &Lab, target: SocketAddr) -> Result<String> {
    let (list, chain, translation) = match lab.dataplane() {
        Dataplane::Iptables => ("iptables-save -t nat", "-A ", "--to-destination"),
        _ => ("nft list table ip kube-proxy", "\tchain ", "dnat to"),
    };
    let rules = lab.cp().sh(list)?;
    let (before, _) = rules
        .split_once(&format!("{translation} {target}"))
        .context("no rule translates to it")?;
    let (_, chain) = before.rsplit_once(chain).context("the rule has no chain")?;
    Ok(chain.split(' ').next().unwrap_or_default().into())
}

/// The rule stands for one call, as when a test's clean-up follows its failure.
fn healed_at_once(lab: &Lab) -> Result<()> {
    let incident = Incident::begin(lab, Spec::DEFAULT)?;
    let (service, target) = (
        incident.webhook.cluster_ip,
        kubelet(&lab.worker, Family::V4),
    );
    let rule = format!("OUTPUT -d {service} -p tcp -j DNAT --to {target}");
    let fault = lab.cp().stage_rule(Family::V4, "nat", &rule)?;
    incident
        .webhook
        .fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("foreign-rewrite", |finding| {
        finding.proven()?.mentions(format!("dnat to {target}"))
    })
}

/// Every source port that the apiserver can get has an entry left from an earlier translation.
fn old_conntrack_entry(lab: &Lab) -> Result<()> {
    const PORTS: &str = "40000 40063";
    const RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
    const STAMPS: &str = "/proc/sys/net/netfilter/nf_conntrack_timestamp";
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let (service, target) = (
        incident.webhook.cluster_ip,
        kubelet(&lab.worker, Family::V4),
    );
    let (source, range) = (lab.cp().addresses.v4, lab.cp().sh(&format!("cat {RANGE}"))?);
    let fault = lab.cp().stage(
        &format!(
            "echo 1 > {STAMPS}; echo {PORTS} > {RANGE}
             for port in $(seq {PORTS}); do
                 conntrack -I -p tcp -s {source} -d {service} --sport $port --dport 443 \
                     --state SYN_SENT --timeout 120 --dst-nat {target}
             done"
        ),
        &format!(
            "echo {} > {RANGE}; echo 0 > {STAMPS}; conntrack -D -d {service}",
            range.trim()
        ),
    )?;
    incident.recorder.settle()?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("stale-dataplane", |finding| {
        finding
            .mentions("conntrack entry")?
            .mentions("older")?
            .mentions(target)
    })
}

/// Shaped like kube-proxy's rules for 5,000 Services, and loaded while the recorder listens. The
/// culprit is the last rule of the long chain.
fn fifty_thousand_rules(lab: &Lab) -> Result<()> {
    const SERVICES: u16 = 5_000;
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let (mut chains, mut entries) = (String::new(), String::new());
    for number in 0..SERVICES {
        let [high, low] = number.to_be_bytes();
        let picks =
            (1..10).map(|port| format!("tcp sport {port} dnat to 10.201.{high}.{low}:{port}\n"));
        writeln!(chains, "chain s{number} {{\n{}}}", String::from_iter(picks))?;
        writeln!(
            entries,
            "ip daddr 10.200.{high}.{low} tcp dport 443 jump s{number}"
        )?;
    }
    let contents =
        format!("{chains}chain all_services {{ type nat hook output priority -150\n{entries}}}");
    let crowd = stage_table(lab.cp(), "ip crowd", &contents)?;
    incident.webhook.passes()?;

    let (service, target) = (
        incident.webhook.cluster_ip,
        kubelet(&lab.worker, Family::V4),
    );
    lab.cp().sh(&format!(
        "nft add rule ip crowd all_services ip daddr {service} tcp dport 443 dnat to {target}"
    ))?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    let is_capture = |it: &serde_json::Value| it["connection"].is_string();
    incident.recorder.until("the capture", |trace| {
        Ok(trace.records("dataplane")?.iter().any(is_capture))
    })?;
    crowd.heal()?;
    let status = fs::read_to_string(format!("/proc/{}/status", incident.recorder.daemon.pid()))?;
    let ended = incident.end()?;

    let heap = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB"));
    let heap: u64 = heap.context("no RssAnon")?.parse()?;
    ensure!(heap < 64 << 10, "the recorder grew to {heap} kB");
    let size = fs::metadata(&ended.trace.path)?.len();
    ensure!(size < 1 << 20, "the trace grew to {size} bytes");
    let capture = ended
        .trace
        .records("dataplane")?
        .into_iter()
        .find(is_capture)
        .context("no capture")?;
    ensure!(
        capture["netfilter"]["truncated"].is_null(),
        "the walk did not finish: {capture}"
    );
    ended.blames("foreign-rewrite", |finding| {
        finding
            .mentions("ip crowd")?
            .mentions("all_services")?
            .mentions(format!("dnat to {target}"))
    })
}
