# Installs or upgrades slurmrecover from the packages of `make packages`. Jobs may be running.
#
#   ansible-playbook -i inventory.ini slurmrecover.yml -e slurmrecover_packages=/path/to/dist
#
# It leaves slurm.conf alone. Add the hook there once this has reached every node; see docs/install.md.
- name: Install slurmrecover
  hosts: gpu_nodes:other_nodes
  become: true
  gather_subset: ["!all", "!min", pkg_mgr, service_mgr]
  vars:
    is_gpu_node: "{{ 'gpu_nodes' in group_names }}"
    kind: "{{ 'deb' if ansible_facts.pkg_mgr == 'apt' else 'rpm' }}"
    folder: "{{ slurmrecover_packages | default(playbook_dir ~ '/../../dist') }}"
    built: "{{ query('ansible.builtin.fileglob', folder ~ '/slurmrecover[-_]*.' ~ kind) }}"
    copy: /var/cache/slurmrecover.{{ kind }}

  tasks:
    - name: Require one package to install
      ansible.builtin.assert:
        that: built | length == 1
        fail_msg: >-
          {{ folder }} must hold one .{{ kind }} of slurmrecover, and has {{ built | length }}.
          Run make packages, or set slurmrecover_packages.
        quiet: true

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ built[0] }}"
        dest: "{{ copy }}"
        mode: "0644"
      register: copied

    - name: Install it, and configure the daemon
      # With --check, a new package has not been copied, and these would fail for want of it.
      when: not (ansible_check_mode and copied is changed)
      block:
        - name: Install the .deb
          ansible.builtin.apt:
            deb: "{{ copy }}"
            install_recommends: false
          when: kind == 'deb'

        - name: Install the .rpm
          ansible.builtin.dnf:
            name: "{{ copy }}"
            disable_gpg_check: true  # unless you sign it
          when: kind == 'rpm'

        - name: Write the config, if slurmrecover accepts it
          ansible.builtin.copy:
            content: "{{ slurmrecover_config | to_nice_yaml(indent=2) }}"
            dest: /etc/slurmrecover/config.yaml
            mode: "0644"
            validate: /usr/bin/slurmrecover config check %s
          when: slurmrecover_config is defined
          register: configured

        # Some keys need a restart, which jobs and recoveries outlive.
        - name: Run the daemon
          ansible.builtin.systemd_service:
            name: slurmrecover
            enabled: true
            state: "{{ 'restarted' if configured is changed else 'started' }}"
          when: is_gpu_node
