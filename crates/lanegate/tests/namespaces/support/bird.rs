//! The routing daemon BIRD, in a lab's host.

use crate::support::lab::{Host, Lab, eventually, tool};

pub struct Bird {
    host: Host,
}

impl Bird {
    pub fn start(lab: &Lab, host: &Host, config: &str) -> Self {
        let name = &host.namespace;
        let file = lab.write(&format!("{name}.bird"), config);
        lab.spawn(host, &format!("{} -f -c {file} -s {name}.ctl", tool("bird").display()));
        let bird = Self { host: host.clone() };
        eventually("BIRD answers", || host.succeeds(&bird.command("show status")));
        bird
    }

    fn command(&self, request: &str) -> String {
        format!("{} -s {}.ctl {request} | tail -n +2", tool("birdc").display(), self.host.namespace)
    }

    pub fn ask(&self, request: &str) -> String {
        self.host.sh(&self.command(request))
    }
}
