//! The hub's two requests: what a file is, and its bytes.

use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{is_plain, variable};
use crate::error::{Error, Result, refuse};

/// How many times in a row a download may break off without having come any further.
const ATTEMPTS: usize = 3;
const MOST_REDIRECTS: usize = 5;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
}

/// A file on the hub.
pub(super) struct Remote {
    url: String,
    pub commit: String,
    /// The hash of the contents, which names them in the cache.
    pub etag: String,
    pub size: u64,
}

impl Client {
    /// The client trusts the system's certificates, and uses the proxy that the environment names.
    pub fn new(endpoint: &str, id: &str, token: Option<String>) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        // The other provider, which has post-quantum key exchange, takes minutes to build.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = Some(Duration::from_secs(seconds.unwrap_or(30).into()));
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("ferrofuse/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files are redirected to storage on another host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(patience);
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self { agent: agent.build().into(), endpoint, id: id.to_owned(), token }
    }

    /// Describes a file of the model, or gives `None` if there is none of that name.
    pub fn describe(&self, revision: &str, name: &str) -> Result<Option<Remote>> {
        let mut url = format!("{}/{}/resolve/{revision}/{name}", self.endpoint, self.id);
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            if response.status() == 404 {
                return Ok(None);
            }
            self.check_status(&response)?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            // A redirect within the hub is followed. One to storage already describes the file.
            if let Some(path) = header("location").filter(|location| location.starts_with('/')) {
                let Some(root) = origin(&url) else { break };
                url = root + path;
                continue;
            }
            let etag = header("x-linked-etag").or(header("etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let size =
                header("x-linked-size").or(header("content-length").filter(|_| response.status() == 200));
            return match (header("x-repo-commit"), etag, size.and_then(|size| size.parse().ok())) {
                (Some(commit), Some(etag), Some(size)) if is_plain(commit) && is_plain(etag) => {
                    Ok(Some(Remote { commit: commit.to_owned(), etag: etag.to_owned(), size, url }))
                }
                _ => Err(Error::Io(format!("{self} does not give the commit, hash and size of {name}"))),
            };
        }
        Err(Error::Io(format!("{self} redirects {name} without end")))
    }

    /// Appends to `file` what it still lacks of `remote`, and reports its length as it grows.
    pub fn complete(&self, remote: &Remote, file: &mut File, progress: &mut dyn FnMut(u64)) -> Result<()> {
        let len = |file: &File| file.metadata().map(|facts| facts.len()).map_err(|why| remote.failure(why));
        let (mut furthest, mut failures) = (len(file)?, 0);
        while len(file)? != remote.size {
            let outcome = self.fetch(remote, file, len(file)?, progress);
            failures = if len(file)? > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(len(file)?);
            if failures == ATTEMPTS {
                outcome?;
                return Err(remote.failure(format!("it gave {} bytes, not {}", len(file)?, remote.size)));
            }
        }
        Ok(())
    }

    fn fetch(
        &self,
        remote: &Remote,
        file: &mut File,
        mut len: u64,
        progress: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let mut request = self.agent.get(&remote.url);
        if (1..remote.size).contains(&len) {
            request = request.header("range", format!("bytes={len}-"));
        }
        let response = self.send(request)?;
        self.check_status(&response)?;
        if response.status() != 206 {
            file.set_len(0).map_err(|why| remote.failure(why))?;
            len = 0;
        }
        // One byte too many is let through, so that a body that is too long is not taken for the file.
        let mut body = response.into_body().into_reader().take((remote.size - len).saturating_add(1));
        let mut buffer = vec![0; 1 << 20];
        loop {
            let count = body.read(&mut buffer).map_err(|why| remote.failure(why))?;
            if count == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..count]).map_err(|why| remote.failure(why))?;
            len += count as u64;
            progress(len);
        }
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.header("accept-encoding", "identity").call();
        response.map_err(|why| Error::Io(format!("{self} cannot be reached: {why}")))
    }

    fn check_status(&self, response: &Response<Body>) -> Result<()> {
        let (status, id) = (response.status(), &self.id);
        match status.as_u16() {
            200..=399 => Ok(()),
            401 | 403 => refuse!(
                "{self} refuses `{id}` ({status}): the model does not exist, or it is private or gated and needs \
                 the HF_TOKEN of an account with access"
            ),
            _ => Err(Error::Io(format!("{self} answers {status} for `{id}`"))),
        }
    }
}

/// The scheme and the host of an address.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}

impl Remote {
    fn failure(&self, why: impl fmt::Display) -> Error {
        Error::Io(format!("cannot download {}: {why}", self.url))
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the hub at {}", self.endpoint)
    }
}
