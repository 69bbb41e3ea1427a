# shellcheck shell=bash
# Sourced by the other scripts. It installs what they lack on Debian and Ubuntu, and elsewhere
# names it. With VERBLINE_NO_INSTALL=1 it installs nothing anywhere.

PATH=$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

has_library() { ldconfig -p | grep -E "$1" >/dev/null; }

# Whether what Debian's package $1 provides is here, under whatever name.
is_present() {
  case $1 in
    build-essential) has cc && has make ;;
    # Not libclang-cpp, which other packages bring and bindgen cannot use.
    libclang-dev) [[ -n ${LIBCLANG_PATH:-} ]] || has_library 'libclang(-[0-9.]+)?\.so' ;;
    libibverbs1) has_library libibverbs.so.1 ;;
    librdmacm1) has_library librdmacm.so.1 ;;
    ibverbs-providers) compgen -G '/etc/libibverbs.d/*.driver' >/dev/null ;;
    ibverbs-utils) has ibv_devinfo ;;
    rdmacm-utils) has rping && has udaddy && has mckey ;;
    gcc-aarch64-linux-gnu) has aarch64-linux-gnu-gcc ;;
    libc6-dev-arm64-cross) aarch64-linux-gnu-gcc -E -include pthread.h - </dev/null &>/dev/null ;;
    llvm) has llvm-symbolizer ;;
    perftest) has ib_send_lat ;;
    iproute2) has ip && has rdma ;;
    qemu-system-x86) has qemu-system-x86_64 ;;
    busybox-static) has busybox && ! ldd "$(command -v busybox)" &>/dev/null ;;
    kmod) has depmod ;;
    xz-utils) has xz ;;
    *) has "$1" ;;
  esac
}

# Runs apt-get, as root.
apt_get() {
  local as_root=()
  if ((EUID != 0)); then
    has sudo || die "run this as root first: apt-get $*"
    as_root=(sudo)
  fi
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@" >&2 || die "apt-get $* failed"
}

may_install() { has apt-get && [[ -z ${VERBLINE_NO_INSTALL:-} ]]; }

need_packages() {
  local package missing=()
  for package; do is_present "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  may_install || die "install what Debian and Ubuntu call: ${missing[*]}"
  echo "${0##*/}: installing ${missing[*]}" >&2
  apt_get update
  apt_get install -y --no-install-recommends "${missing[@]}"
}

least_rust_version() { sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml; }

rust_version() { rustc --version 2>/dev/null | cut -d ' ' -f 2; }

is_at_least() { printf '%s\n' "$2" "$1" | sort -CV; }

may_use_rustup() { has rustup && [[ -z ${VERBLINE_NO_INSTALL:-} ]]; }

# Whether rustup has the toolchain $1, or can get it.
get_toolchain() {
  RUSTUP_AUTO_INSTALL=0 rustup run "$1" rustc --version &>/dev/null ||
    { may_use_rustup && rustup toolchain install --no-self-update --profile minimal "$1"; }
}

# Whether Rust's standard library for the target $1 is here, or rustup can get it.
get_target() {
  [[ -d $(rustc --print target-libdir --target "$1") ]] || { may_use_rustup && rustup target add "$1"; }
}

# Checks for a toolchain that is new enough, with the components named (clippy, rustfmt).
need_rust() {
  local least found component
  least=$(least_rust_version)
  if ! has cargo && ! has rustup && may_install; then
    # Debian 13 and Ubuntu 24.04 package rustup. The rustc that they package is too old.
    apt_get update
    if apt-cache show rustup &>/dev/null; then need_packages rustup; fi
  fi
  if may_use_rustup && ! cargo --version &>/dev/null; then
    rustup default stable
  fi
  found=$(rust_version) ||
    die "Rust $least or later is needed: get it from https://rustup.rs"
  is_at_least "$found" "$least" ||
    die "Rust $least or later is needed, not $found: run 'rustup update', or see https://rustup.rs"
  for component; do
    cargo "${component#rust}" --version &>/dev/null || { has rustup && rustup component add "$component"; } ||
      die "Rust's $component is missing: install it"
  done
}

# The packages that building with the default features takes, and that finding a card does.
need_build_tools() {
  need_packages build-essential cmake libclang-dev libibverbs1 librdmacm1 ibverbs-providers
}

# All that scripts/softroce-vm takes. It downloads a kernel, so apt needs its lists.
need_virtual_machine() {
  need_packages qemu-system-x86 busybox-static cpio kmod xz-utils zstd iproute2
  if may_install && [[ -z $(apt-cache pkgnames linux-image-) ]]; then apt_get update; fi
}

# Prints the name of the first card that has an active port, if any has. It needs ibverbs-utils.
active_card() {
  { ibv_devinfo 2>/dev/null || true; } |
    awk '/hca_id:/ { name = $2 } /PORT_ACTIVE/ && !seen++ { print name }'
}
