//! A health check and Prometheus metrics, both from [`Device::snapshot`], on `cuda` or `cpu`.
//!
//! It serves `/health`, `/metrics` and `/snapshot` on loopback, and asks for them itself while one
//! request is stuck. Then it cancels that request, and shuts the device down.

use std::fmt::Write as _;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use hal_core::{Device, Registry, Semaphore, Shutdown, Snapshot};

/// A server would allow its longest request.
const TOO_OLD: Duration = Duration::from_millis(50);
const REQUESTS: usize = 4;

fn main() -> Result<()> {
    let registry = Registry::new([cuda_hal::driver(), cpu_hal::driver()]);
    let uri = std::env::args().nth(1);
    let device = uri.map_or_else(|| registry.open_default(), |uri| registry.open(&uri))?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (address, served) = (listener.local_addr()?, device.clone());
    let server = thread::spawn(move || {
        listener.incoming().take(REQUESTS).try_for_each(|client| respond(&served, client?))
    });

    let cache = device.allocate(64 << 20)?.with_label("cache");
    let (queue, prefilled) =
        (device.queue(0).with_label("decode"), Semaphore::new().with_label("prefilled"));
    let stuck = queue.fill(&cache, 1u32).after(&prefilled.at(1)).with_label("request 7").send()?;
    println!("{}\n", stuck.wait_timeout(2 * TOO_OLD).expect_err("nothing signals it"));

    ensure!(get(address, "/health")?.contains("503"), "a stuck request is unhealthy");
    ensure!(get(address, "/metrics")?.contains(r#"hal_held{queue="0",label="decode"} 1"#));
    ensure!(get(address, "/snapshot")?.contains(r#""label":"request 7""#));
    ensure!(stuck.cancel() && stuck.wait().is_err());
    ensure!(get(address, "/health")?.contains("200 OK"));
    server.join().expect("the server does not panic")?;
    Ok(device.shut_down(Shutdown::Drain, Duration::from_secs(5))?)
}

fn respond(device: &Device, mut client: TcpStream) -> io::Result<()> {
    let lines = BufReader::new(io::Read::take(&client, 8192)).lines().map_while(io::Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let snapshot = device.snapshot();
    let (status, body) = match head.first().and_then(|line| line.split(' ').nth(1)) {
        Some("/health") if is_healthy(&snapshot) => ("200 OK", snapshot.to_string()),
        Some("/health") => ("503 Service Unavailable", snapshot.to_string()),
        Some("/metrics") => ("200 OK", metrics(&snapshot)),
        Some("/snapshot") => ("200 OK", serde_json::to_string(&snapshot)?),
        _ => ("404 Not Found", String::new()),
    };
    write!(client, "HTTP/1.0 {status}\r\nContent-Type: text/plain; charset=utf-8\r\n\r\n{body}")
}

fn is_healthy(snapshot: &Snapshot) -> bool {
    let mut unfinished = snapshot.queues.iter().flat_map(|queue| &queue.oldest);
    snapshot.fault.is_none() && unfinished.all(|submission| submission.age < TOO_OLD)
}

/// Prometheus's text format, in which the samples of one metric stand together.
fn metrics(snapshot: &Snapshot) -> String {
    let escape =
        |label: &str| label.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    let mut text = format!("hal_faulted {}\n", u8::from(snapshot.fault.is_some()));
    for (metric, name) in
        ["sent_total", "failed_total", "added_waits_total", "in_flight", "held", "oldest_seconds"]
            .into_iter()
            .enumerate()
    {
        for queue in snapshot.queues.iter().filter(|queue| queue.sent > 0) {
            let counts = [queue.sent, queue.failed, queue.added_waits, queue.in_flight, queue.held];
            let oldest = || queue.oldest.first().map_or(0.0, |it| it.age.as_secs_f64());
            let value = counts.get(metric).map_or_else(oldest, |&count| count as f64);
            let label = escape(queue.label.as_deref().unwrap_or_default());
            _ = writeln!(text, r#"hal_{name}{{queue="{}",label="{label}"}} {value}"#, queue.index);
        }
    }
    let memory = &snapshot.memory;
    for (holder, bytes) in [
        ("buffers", memory.buffers),
        ("scratch", memory.scratch),
        ("pooled", memory.pooled),
        ("graphs", memory.graphs),
    ] {
        _ = writeln!(text, r#"hal_memory_bytes{{holder="{holder}"}} {bytes}"#);
    }
    for held in &memory.labels {
        _ = writeln!(text, r#"hal_buffer_bytes{{label="{}"}} {}"#, escape(&held.label), held.bytes);
    }
    text
}

fn get(server: SocketAddr, path: &str) -> Result<String> {
    let mut stream = TcpStream::connect(server)?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
    let response = io::read_to_string(stream)?;
    println!("GET {path}\n{response}\n");
    Ok(response)
}
