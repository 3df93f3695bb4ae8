//! This file drives a headless Chromium over WebDriver.

use std::path::Path;
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub struct Browser {
    session: String,
    _driver: Process,
    _folder: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let (folder, port) = (scratch_dir(), free_port());
        let mut driver = Command::new("chromedriver");
        driver
            .arg(format!("--port={port}"))
            .env("TMPDIR", folder.path());
        let driver = Process::spawn(&mut driver, &folder.path().join("chromedriver.log"));
        let url = format!("http://127.0.0.1:{port}/session");
        let args = [
            "--headless",
            // Chromium's sandbox does not start as root, which a container's user often is.
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--hide-scrollbars",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wishes = json!({ "capabilities": { "alwaysMatch": {
            "goog:chromeOptions": { "args": args },
            "goog:loggingPrefs": { "browser": "ALL" },
        } } });
        let mut answer = None;
        eventually("chromedriver", async || {
            answer = request("POST", &url, None, Some(wishes.clone())).await.ok();
            answer.is_some()
        })
        .await;
        let answer = answer.unwrap().json();
        let id = answer["value"]["sessionId"].as_str();
        let browser = Self {
            session: format!("{url}/{}", id.unwrap_or_else(|| panic!("{answer}"))),
            _driver: driver,
            _folder: folder,
        };
        browser.resize(1240, 1000).await;
        browser
    }

    pub async fn open(&self, url: &str) {
        self.post("url", json!({ "url": url })).await;
    }

    pub async fn resize(&self, width: u32, height: u32) {
        let params =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": params });
        self.post("goog/cdp/execute", command).await;
    }

    /// Clicks the first link or button that has this text, and waits for the page that follows.
    pub async fn click(&self, text: &str) {
        let path = format!("//*[self::a or self::button][normalize-space()='{text}']");
        self.follow("xpath", &path).await;
    }

    pub async fn follow(&self, using: &str, selector: &str) {
        let element = self.find(using, selector).await;
        self.evaluate("window.isOld = true").await;
        self.post(&format!("{element}/click"), json!({})).await;
        let is_new = "!window.isOld && document.readyState == 'complete'";
        eventually("a new page", async || self.evaluate(is_new).await == true).await;
    }

    pub async fn fill(&self, field: &str, text: &str) {
        let element = self.find("css selector", &format!("[name={field}]")).await;
        self.post(&format!("{element}/clear"), json!({})).await;
        self.post(&format!("{element}/value"), json!({ "text": text }))
            .await;
    }

    /// Returns the visible text of each element that the CSS selector finds.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let script =
            format!("[...document.querySelectorAll({selector:?})].map(it => it.innerText)");
        serde_json::from_value(self.evaluate(&script).await).unwrap()
    }

    pub async fn assert_shows(&self, text: &str) {
        let page = self.texts("body").await.concat();
        assert!(page.contains(text), "no {text:?} in:\n{page}");
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        self.post("execute/sync", script).await
    }

    /// Returns the errors that the browser has logged since the last call.
    pub async fn complaints(&self) -> Value {
        self.post("se/log", json!({ "type": "browser" })).await
    }

    /// Saves a picture, if `XDELAY_TEST_SCREENSHOTS` names a folder.
    pub async fn screenshot(&self, name: &str) {
        if let Some(folder) = std::env::var_os("XDELAY_TEST_SCREENSHOTS") {
            let picture = self.call("GET", "screenshot", None).await;
            let picture = BASE64_STANDARD.decode(picture.as_str().unwrap()).unwrap();
            std::fs::write(Path::new(&folder).join(format!("{name}.png")), picture).unwrap();
        }
    }

    async fn find(&self, using: &str, selector: &str) -> String {
        let found = self
            .post("element", json!({ "using": using, "value": selector }))
            .await;
        let id = found.as_object().unwrap().values().next().unwrap();
        format!("element/{}", id.as_str().unwrap())
    }

    async fn post(&self, command: &str, body: Value) -> Value {
        self.call("POST", command, Some(body)).await
    }

    async fn call(&self, method: &str, command: &str, body: Option<Value>) -> Value {
        let url = format!("{}/{command}", self.session);
        let response = request(method, &url, None, body).await.unwrap();
        assert_eq!(response.status, 200, "{command}: {}", response.body);
        response.json()["value"].take()
    }
}
