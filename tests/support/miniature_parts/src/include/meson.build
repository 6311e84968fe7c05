configure_file(output: 'pg_config.h', configuration: config, install_dir: 'include/server')
configure_file(input: 'generated.dat', output: 'generated.h', copy: true)
install_headers('catversion.h', 'pg_control.h', subdir: 'server/catalog')
