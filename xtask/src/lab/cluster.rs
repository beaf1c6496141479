//! A cluster's identity, and the control-plane programs that serve it.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::Result;
use base64::prelude::*;
use rcgen::KeyPair;
use serde_json::json;

use super::{
    Api, Authority, Daemon, Node, command,
    network::{POD_RANGES, SERVICE_RANGES},
};

pub struct Cluster {
    name: String,
    port: u16,
    etcd: Node,
    pub ca: Authority,
    ca_file: PathBuf,
    token_key: PathBuf,
}

/// What an apiserver gets beyond the lab's usual command line.
#[derive(Clone, Default, PartialEq)]
pub struct Extras {
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Runs this program, such as a link named `k3s-server`, in place of `kube-apiserver`.
    pub program: Option<PathBuf>,
}

pub(super) fn start_etcd(node: &Node) -> Result<Daemon> {
    let url = format!("http://{}:2379", node.addresses.v4);
    node.daemon(
        "etcd",
        command("etcd")
            .args(["--data-dir=/run/etcd", "--log-level=warn"])
            .args(["--heartbeat-interval=20", "--election-timeout=200"])
            .arg("--listen-peer-urls=http://127.0.0.1:2380")
            .arg(format!("--listen-client-urls={url}"))
            .arg(format!("--advertise-client-urls={url}")),
    )
}

impl Cluster {
    /// A cluster whose apiservers listen on `port`. Several can share the etcd on `etcd`.
    pub fn new(name: &str, port: u16, etcd: &Node) -> Result<Self> {
        let ca = Authority::new(name)?;
        let token_key = KeyPair::generate()?;
        let token_key = token_key.serialize_pem() + &token_key.public_key_pem();
        Ok(Self {
            name: name.into(),
            port,
            etcd: etcd.clone(),
            ca_file: etcd.write(&format!("{name}-ca.crt"), ca.pem())?,
            token_key: etcd.write(&format!("{name}-tokens.key"), token_key)?,
            ca,
        })
    }

    pub fn ca_file(&self) -> &PathBuf {
        &self.ca_file
    }

    fn address(&self, node: &Node) -> SocketAddr {
        (node.addresses.v4, self.port).into()
    }

    /// A client for the apiserver on `node`.
    pub fn api(&self, node: &Node) -> Result<Api> {
        Api::new(node, self.address(node), &self.ca)
    }

    /// Writes a kubeconfig for `user` in `group`, aimed at the apiserver on `node`.
    pub fn kubeconfig(&self, node: &Node, user: &str, group: &str) -> Result<PathBuf> {
        let (name, identity) = (&self.name, self.ca.user(user, group)?);
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
            "clusters": [{"name": name, "cluster": {
                "server": format!("https://{}", self.address(node)),
                "certificate-authority-data": self.ca.bundle(),
            }}],
            "users": [{"name": user, "user": {
                "client-certificate-data": BASE64_STANDARD.encode(identity.certificate),
                "client-key-data": BASE64_STANDARD.encode(identity.key),
            }}],
        });
        let file = format!("{name}-{}.kubeconfig", user.replace(':', "-"));
        node.write(&file, config.to_string())
    }

    pub fn admin_kubeconfig(&self, node: &Node) -> Result<PathBuf> {
        self.kubeconfig(node, "admin", "system:masters")
    }

    /// Starts an apiserver without waiting for it. Like a static pod, it gets a new cgroup under
    /// `kubepods` at each start.
    pub fn start_apiserver(&self, node: &Node, extras: &Extras) -> Result<Daemon> {
        static STARTS: AtomicU32 = AtomicU32::new(1);
        let (name, address) = (&self.name, node.addresses.v4.to_string());
        let serving = self
            .ca
            .server(&["kubernetes.default.svc", &address, "10.96.0.1"])?;
        let serving = node.write(
            &format!("{name}-apiserver.pem"),
            serving.certificate + &serving.key,
        )?;
        let client = self.ca.user("apiserver", "system:masters")?;
        let client = node.write(
            &format!("{name}-client.pem"),
            client.certificate + &client.key,
        )?;

        let mut apiserver = command(extras.program.clone().unwrap_or("kube-apiserver".into()));
        for (flag, file) in [
            ("--tls-cert-file", &serving),
            ("--tls-private-key-file", &serving),
            ("--kubelet-client-certificate", &client),
            ("--kubelet-client-key", &client),
            ("--client-ca-file", &self.ca_file),
            ("--service-account-key-file", &self.token_key),
            ("--service-account-signing-key-file", &self.token_key),
        ] {
            apiserver.arg(format!("{flag}={}", file.display()));
        }
        apiserver
            .arg(format!(
                "--etcd-servers=http://{}:2379",
                self.etcd.addresses.v4
            ))
            .arg(format!("--etcd-prefix=/{name}"))
            .arg(format!("--advertise-address={address}"))
            .arg(format!("--secure-port={}", self.port))
            .arg(format!(
                "--service-cluster-ip-range={}",
                SERVICE_RANGES.join(",")
            ))
            .arg("--service-account-issuer=https://kubernetes.default.svc")
            .arg("--kubelet-preferred-address-types=InternalIP")
            .args(["--authorization-mode=Node,RBAC", "--allow-privileged"])
            .args(&extras.args)
            .envs(extras.env.iter().cloned());
        let start = STARTS.fetch_add(1, Ordering::Relaxed);
        node.daemon_in(&format!("kubepods/apiserver-{start}"), &mut apiserver)
    }

    /// Starts the controller-manager and the scheduler.
    pub(super) fn start_controllers(&self, node: &Node) -> Result<[Daemon; 2]> {
        let kubeconfig = self.kubeconfig(node, "controllers", "system:masters")?;
        let base = |program| {
            let mut base = command(program);
            base.args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"])
                .arg(&kubeconfig);
            base
        };
        let mut manager = base("kube-controller-manager");
        manager
            .arg("--flex-volume-plugin-dir=/run/flex")
            .arg(format!("--cluster-cidr={}", POD_RANGES.join(",")))
            .arg(format!("--root-ca-file={}", self.ca_file.display()))
            .arg(format!(
                "--service-account-private-key-file={}",
                self.token_key.display()
            ));
        Ok([
            node.daemon("kube-controller-manager", &mut manager)?,
            node.daemon("kube-scheduler", &mut base("kube-scheduler"))?,
        ])
    }
}
