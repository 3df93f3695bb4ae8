//! `xdelay completions` prints a shell's completion script.

use clap_complete::Shell;

use super::terminal;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(xdelay completions bash)
  xdelay completions zsh > \"${fpath[1]}/_xdelay\"
  xdelay completions fish > ~/.config/fish/completions/xdelay.fish")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args, mut cli: clap::Command) -> anyhow::Result<()> {
    // The script goes into a buffer first, because the generator panics when it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "xdelay", &mut script);
    terminal::ignore_broken_pipe(terminal::write(String::from_utf8(script)?))
}
