//! The flags that say who may take part in a sweep.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use kvferry_fleet::bench::{Access, Tls};

use crate::failure::Failure;

/// The secret is never a flag, since other users can read a command line.
const SECRET_VARIABLE: &str = "KVFERRY_SECRET";

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Access")]
pub(super) struct AccessArgs {
    /// A text file with a secret that both hosts hold [default: $KVFERRY_SECRET]
    #[arg(long, value_name = "FILE", requires = "two_hosts")]
    secret_file: Option<PathBuf>,
    /// Listen beyond loopback with neither a secret nor TLS
    #[arg(long, requires = "listen", conflicts_with_all = ["secret_file", "tls_cert"])]
    allow_unauthenticated: bool,
    /// Encrypt with this certificate chain; a listener's must name its host
    #[arg(long, value_name = "FILE.pem", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE.pem", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The authority that signed the other side's certificate
    #[arg(long, value_name = "FILE.pem", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
}

impl AccessArgs {
    /// Reads the files. The secret counts only `between_hosts`: a local sweep makes its own.
    pub fn load(&self, between_hosts: bool) -> Result<Access, Failure> {
        let mut access = Access::default();
        access.allow_unauthenticated = self.allow_unauthenticated;
        if between_hosts {
            access.secret = self.secret()?;
        }
        if let (Some(chain), Some(key), Some(ca)) = (&self.tls_cert, &self.tls_key, &self.tls_ca) {
            let [chain, key, ca] = [read_text(chain)?, read_text(key)?, read_text(ca)?];
            access.tls = Some(Tls::from_pem(chain.as_bytes(), key.as_bytes(), ca.as_bytes())?);
        }
        Ok(access)
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let files = [&self.secret_file, &self.tls_cert, &self.tls_key, &self.tls_ca];
        files.into_iter().flatten().cloned().collect()
    }

    /// The flags that give a second process the same certificates.
    pub fn tls_flags(&self) -> impl Iterator<Item = &OsStr> {
        [("--tls-cert", &self.tls_cert), ("--tls-key", &self.tls_key), ("--tls-ca", &self.tls_ca)]
            .into_iter()
            .filter_map(|(flag, path)| Some([OsStr::new(flag), path.as_ref()?.as_os_str()]))
            .flatten()
    }

    fn secret(&self) -> Result<Option<Vec<u8>>, Failure> {
        let (text, source) = match (&self.secret_file, std::env::var_os(SECRET_VARIABLE)) {
            (Some(path), _) => (read_text(path)?.into_bytes(), path.display().to_string()),
            (None, Some(value)) => (value.into_encoded_bytes(), SECRET_VARIABLE.into()),
            (None, None) => return Ok(None),
        };
        // Editors and shells add line ends, which must not make two secrets differ.
        let lines = text.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
        match lines.filter(|line| !line.is_empty()).collect::<Vec<_>>() {
            lines if lines.is_empty() => Err(Failure::usage(format_args!(
                "{source} holds no secret; make one with `openssl rand -hex 32`"
            ))),
            lines => Ok(Some(lines.join(&b'\n'))),
        }
    }
}

fn read_text(path: &Path) -> Result<String, Failure> {
    kvferry_files::read_text(path, 1, "no secret or certificate is that long")
        .map_err(|cause| Failure::new(format_args!("cannot read {}: {cause}", path.display())))
}
