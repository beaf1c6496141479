//! Kubernetes' and etcd's official release downloads, checked against their published checksums.

use std::{
    env::consts::ARCH,
    fs::{self, Permissions},
    io::{Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::GzDecoder;
use tempfile::NamedTempFile;

const KUBERNETES: &str = "v1.34.3";
const ETCD: &str = "v3.6.5";

#[derive(Clone, Copy)]
pub enum Release {
    Kubernetes,
    Etcd,
}

pub struct Mirrors {
    kubernetes: String,
    etcd: String,
}

impl Mirrors {
    pub fn official() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io/release".into(),
            etcd: "https://github.com/etcd-io/etcd/releases/download".into(),
        }
    }
}

impl Release {
    /// Puts `program` into `dir`, whole and verified or not at all.
    pub fn install(self, program: &str, mirrors: &Mirrors, dir: &Path) -> Result<()> {
        let arch = go_arch();
        let binary = match self {
            Self::Kubernetes => {
                let base = &mirrors.kubernetes;
                let url = format!("{base}/{KUBERNETES}/bin/linux/{arch}/{program}");
                let sum = String::from_utf8(fetch(&format!("{url}.sha256"))?)?;
                fetch_verified(&url, &sum)?
            }
            Self::Etcd => {
                let base = format!("{}/{ETCD}", mirrors.etcd);
                let name = format!("etcd-{ETCD}-linux-{arch}.tar.gz");
                let sums = String::from_utf8(fetch(&format!("{base}/SHA256SUMS"))?)?;
                let sum = sums.lines().find(|line| line.ends_with(&name));
                let sum = sum.with_context(|| format!("{base}/SHA256SUMS lacks {name}"))?;
                extract(&fetch_verified(&format!("{base}/{name}"), sum)?, program)?
            }
        };
        fs::create_dir_all(dir)?;
        let mut file = NamedTempFile::new_in(dir)?;
        file.write_all(&binary)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(0o755))?;
        file.persist(dir.join(program))?;
        Ok(())
    }
}

/// This machine's architecture, as Go and OCI name it.
pub fn go_arch() -> &'static str {
    match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().map(|b| format!("{b:02x}")).collect()
}

fn fetch(url: &str) -> Result<Vec<u8>> {
    let output = super::command("curl")
        .args(["--fail", "--silent", "--show-error", "--location"])
        .args(["--retry", "2", "--connect-timeout", "20", url])
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run curl")?;
    ensure!(output.status.success(), "cannot download {url}");
    Ok(output.stdout)
}

fn fetch_verified(url: &str, checksum_line: &str) -> Result<Vec<u8>> {
    let bytes = fetch(url)?;
    ensure!(
        checksum_line.split_whitespace().next() == Some(&sha256(&bytes)),
        "{url} does not match its published SHA-256 checksum"
    );
    Ok(bytes)
}

fn extract(tgz: &[u8], program: &str) -> Result<Vec<u8>> {
    for entry in tar::Archive::new(GzDecoder::new(tgz)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(program) {
            let mut binary = Vec::new();
            entry.read_to_end(&mut binary)?;
            return Ok(binary);
        }
    }
    bail!("the release archive holds no {program}")
}

#[cfg(test)]
mod tests {
    use std::{
        collections::HashMap,
        io::{BufRead, BufReader},
        net::TcpListener,
        thread,
    };

    use flate2::{Compression, write::GzEncoder};

    use super::*;

    /// Serves `files` on loopback as both mirrors.
    fn mirror<const N: usize>(files: [(String, Vec<u8>); N]) -> Mirrors {
        let files = HashMap::from(files);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let (status, body) = match files.get(head[0].split(' ').nth(1).unwrap()) {
                    Some(body) => ("200 OK", &body[..]),
                    None => ("404 Not Found", &[][..]),
                };
                write!(stream, "HTTP/1.0 {status}\r\n\r\n").unwrap();
                stream.write_all(body).unwrap();
            }
        });
        Mirrors {
            kubernetes: url.clone(),
            etcd: url,
        }
    }

    fn kubelet_mirror(served: &[u8]) -> Mirrors {
        let path = format!("/{KUBERNETES}/bin/linux/{}/kubelet", go_arch());
        mirror([
            (format!("{path}.sha256"), sha256(b"a kubelet").into()),
            (path, served.into()),
        ])
    }

    #[test]
    fn installs_a_kubernetes_program() {
        let dir = tempfile::tempdir().unwrap();
        let mirrors = kubelet_mirror(b"a kubelet");
        Release::Kubernetes
            .install("kubelet", &mirrors, dir.path())
            .unwrap();
        let path = dir.path().join("kubelet");
        assert_eq!(fs::read(&path).unwrap(), b"a kubelet");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o755);
    }

    #[test]
    fn a_damaged_or_missing_download_installs_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let mirrors = kubelet_mirror(b"a kube");
        for (program, reason) in [("kubelet", "checksum"), ("kubectl", "cannot download")] {
            let error = Release::Kubernetes.install(program, &mirrors, dir.path());
            assert!(error.unwrap_err().to_string().contains(reason));
        }
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
    }

    #[test]
    fn takes_etcd_out_of_its_archive() {
        let stem = format!("etcd-{ETCD}-linux-{}", go_arch());
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for name in ["etcdctl", "etcd"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            let path = format!("{stem}/{name}");
            archive
                .append_data(&mut header, path, name.as_bytes())
                .unwrap();
        }
        let tgz = archive.into_inner().unwrap().finish().unwrap();
        let sums = format!("00  other.zip\n{}  {stem}.tar.gz\n", sha256(&tgz));
        let mirrors = mirror([
            (format!("/{ETCD}/SHA256SUMS"), sums.into()),
            (format!("/{ETCD}/{stem}.tar.gz"), tgz),
        ]);
        let dir = tempfile::tempdir().unwrap();
        Release::Etcd.install("etcd", &mirrors, dir.path()).unwrap();
        assert_eq!(fs::read(dir.path().join("etcd")).unwrap(), b"etcd");
    }
}
