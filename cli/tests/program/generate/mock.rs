//! A hub on the loopback interface, which serves one folder as the model `owner/model`.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Working,
    /// Needs the token `secret`.
    Gated,
    /// Sends at most this many bytes of weights for each request.
    BreaksOffAfter(usize),
    /// Closes each connection with no answer.
    Down,
}

#[derive(Default)]
pub struct State {
    pub mode: Mode,
    /// The method and the path of each request.
    pub requests: Vec<String>,
}

pub struct Hub {
    pub endpoint: String,
    pub state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serve(folder: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let _ = answer(&connection, &folder, port, &mut shared.lock().unwrap());
            }
        });
        Self { endpoint: format!("http://127.0.0.1:{port}"), state }
    }
}

/// As the real hub does, it redirects small files within itself, and weights to storage under another host name.
fn answer(mut connection: &TcpStream, folder: &Path, port: u16, state: &mut State) -> io::Result<()> {
    let lines = BufReader::new(connection).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let lines: Vec<String> = lines.collect();
    let [method, path, ..] = lines.first().map_or("", String::as_str).split(' ').collect::<Vec<_>>()[..]
    else {
        return Ok(());
    };
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    state.requests.push(format!("{method} {path}"));
    let mut send = |status: &str, headers: &str, body: &[u8], sent: usize| {
        write!(
            connection,
            "HTTP/1.1 {status}\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n",
            body.len()
        )?;
        connection.write_all(if method == "HEAD" { &[] } else { &body[..sent.min(body.len())] })
    };

    let (place, name) = path.rsplit_once('/').unwrap_or_default();
    let is_model =
        ["main", COMMIT].iter().any(|revision| place == format!("/owner/model/resolve/{revision}"));
    let (is_storage, token) = (place == "/storage", header("authorization"));
    match state.mode {
        Mode::Down => return Ok(()),
        _ if is_storage && token.is_some() => return send("400 Bad Request", "", &[], 0),
        Mode::Gated if !is_storage && token != Some("Bearer secret") => {
            return send("401 Unauthorized", "", &[], 0);
        }
        _ => {}
    }
    let Some(bytes) =
        fs::read(folder.join(name)).ok().filter(|_| is_model || is_storage || place == "/small")
    else {
        return send("404 Not Found", "", &[], 0);
    };
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    let (etag, commit) =
        (format!("etag: \"{:x}\"\r\n", hasher.finish()), format!("x-repo-commit: {COMMIT}\r\n"));
    if is_model && name.ends_with(".safetensors") {
        let location = format!("location: http://localhost:{port}/storage/{name}\r\n");
        return send(
            "302 Found",
            &format!("{location}{commit}x-linked-{etag}x-linked-size: {}\r\n", bytes.len()),
            &[],
            0,
        );
    } else if is_model {
        return send("307 Temporary Redirect", &format!("location: /small/{name}\r\n"), &[], 0);
    }
    let sent =
        if let (Mode::BreaksOffAfter(sent), true) = (state.mode, is_storage) { sent } else { usize::MAX };
    match header("range").and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()) {
        Some(start) => send("206 Partial Content", "", &bytes[start..], sent),
        None => send("200 OK", &(etag + &commit), &bytes, sent),
    }
}
