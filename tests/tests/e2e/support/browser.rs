//! Drives a headless Chromium through WebDriver.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use pavane_dev::{Process, apt_get, free_port};
use pavane_tests::eventually;
use pavane_tests::http::{self, client, send};
use pavane_tests::system::System;
use serde_json::{Value, json};

pub struct Browser {
    session_url: String,
    _driver: Process,
}

impl Browser {
    pub async fn start(system: &System) -> Self {
        if which::which("chromedriver").is_err() {
            let is_installed = apt_get(&["chromium", "chromium-driver"]).unwrap();
            assert!(
                is_installed,
                "this test needs Chromium and chromedriver on PATH"
            );
        }

        let port = free_port().unwrap();
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}"));
        let driver = Process::start(&mut command, &system.folder().join("driver.log")).unwrap();
        http::until(&format!("http://127.0.0.1:{port}/status"), |_| true).await;

        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
            "--remote-debugging-pipe",
        ];
        // Chromium refuses to run as root with its sandbox on.
        let is_root = system.folder().metadata().unwrap().uid() == 0;
        if is_root {
            flags.push("--no-sandbox");
        }

        let options = json!({
            "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": flags } } },
        });
        let sessions_url = format!("http://127.0.0.1:{port}/session");
        let session = send(client().post(&sessions_url).json(&options)).await.body;
        let Some(id) = session["value"]["sessionId"].as_str() else {
            panic!("no session was started: {session}");
        };
        Self {
            session_url: format!("{sessions_url}/{id}"),
            _driver: driver,
        }
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url })).await.unwrap();
    }

    pub async fn click(&self, selector: &str) {
        self.act_on(selector, "click", json!({})).await;
    }

    pub async fn type_into(&self, selector: &str, text: &str) {
        self.act_on(selector, "value", json!({ "text": text }))
            .await;
    }

    /// Waits until the page shows this text, and returns its title followed by all of its text.
    pub async fn wait_for_text(&self, text: &str) -> String {
        let script = "return document.title + document.body.textContent";
        eventually(&format!("the page shows {text}"), async || {
            let request = json!({ "script": script, "args": [] });
            let answer = self.post("/execute/sync", request).await?;
            let page = answer.as_str().map(String::from);
            page.filter(|page| page.contains(text))
        })
        .await
    }

    pub async fn quit(self) {
        send(client().delete(&self.session_url)).await;
    }

    /// The page redraws itself, so an element may have to be found again.
    async fn act_on(&self, selector: &str, action: &str, body: Value) {
        eventually(&format!("{selector} can be used"), async || {
            let query = json!({ "using": "css selector", "value": selector });
            let element = self.post("/element", query).await?;
            let id = element.as_object()?.values().next()?.as_str()?;
            self.post(&format!("/element/{id}/{action}"), body.clone())
                .await
        })
        .await;
    }

    /// Sends a WebDriver command, and returns its value if it succeeds.
    async fn post(&self, path: &str, body: Value) -> Option<Value> {
        let url = format!("{}{path}", self.session_url);
        let reply = send(client().post(url).json(&body)).await;
        if reply.status != 200 {
            return None;
        }
        Some(reply.body["value"].clone())
    }
}
