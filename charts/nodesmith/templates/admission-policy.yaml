{{- /* RBAC cannot limit a patch to some fields, so this limits it to those of planning/rules/detached.py. */}}
{{- if include "nodesmith.patchesPods" . }}
{{- $user := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "nodesmith.serviceAccount" .) }}
{{- $hash := "pod-template-hash" }}
{{- $record := "nodesmith.dev/detached" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodesmith.metadata" (dict "root" $ "clusterWide" true) }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: only-nodesmith
      expression: {{ printf "request.userInfo.?username.orValue('') == %q" $user | quote }}
  variables:
    - name: detaches
      expression: "'{{ $record }}' in object.metadata.?annotations.orValue({})"
    # Putting back is detaching in reverse, so most rules compare the pod's two states, whichever came first.
    - name: attached
      expression: "dyn(variables.detaches ? oldObject.metadata : object.metadata)"
    - name: detached
      expression: "dyn(variables.detaches ? object.metadata : oldObject.metadata)"
    {{- range $field := list "hash" "replicaSet" "replicaSetUid" }}
    - name: {{ $field }}
      expression: >-
        variables.detached.annotations['{{ $record }}'].find(r'"{{ $field }}"\s*:\s*"[^"]*"').split('"')[3]
    {{- end }}
    {{- range $one := list "attached" "detached" }}
    - name: {{ $one }}Owners
      expression: variables.{{ $one }}.?ownerReferences.orValue([])
    {{- end }}
    {{- range $one, $other := dict "attached" "detached" "detached" "attached" }}
    - name: {{ $one }}Only
      expression: >-
        variables.{{ $one }}Owners.filter(a, !variables.{{ $other }}Owners.exists(b,
          ['apiVersion', 'kind', 'name', 'uid'].all(field, a[field] == b[field]) &&
          ['controller', 'blockOwnerDeletion'].all(flag, a[?flag].orValue(false) == b[?flag].orValue(false))))
    {{- end }}
    - name: managers
      expression: dyn(object.metadata).?managedFields.orValue([])
  validations:
    - message: nodesmith may only detach a pod from its ReplicaSet, or put it back
      expression: >-
        '{{ $record }}' in variables.detached.?annotations.orValue({}) &&
        '{{ $hash }}' in variables.attached.?labels.orValue({}) &&
        variables.attachedOwners.exists(owner, owner.?controller.orValue(false)) &&
        (!variables.detaches ||
          !('{{ $hash }}' in object.metadata.?labels.orValue({})) &&
          !variables.detachedOwners.exists(owner, owner.?controller.orValue(false)) &&
          variables.detachedOwners.exists(owner, owner.kind == 'Deployment'))
    - message: nodesmith may not change a pod's spec, finalizers or generateName
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
        object.metadata.?generateName.orValue('') == oldObject.metadata.?generateName.orValue('')
    # The server enters in managedFields what a client sets, and only then calls mutating webhooks. So a value that no
    # manager has is a webhook's. A pod without managedFields gets no such allowance.
    {{- range $map, $own := dict "labels" $hash "annotations" $record }}
    - message: nodesmith may change none of a pod's {{ $map }} but {{ $own }}
      expression: >-
        oldObject.metadata.?{{ $map }}.orValue({}).all(key,
          key == '{{ $own }}' || key in object.metadata.?{{ $map }}.orValue({})) &&
        object.metadata.?{{ $map }}.orValue({}).all(key,
          key == '{{ $own }}' ||
          oldObject.metadata.?{{ $map }}[?key] == optional.of(object.metadata.{{ $map }}[key]) ||
          size(variables.managers) > 0 &&
          !variables.managers.exists(manager, manager.?fieldsV1[?'f:metadata'][?'f:{{ $map }}'][?('f:' + key)].hasValue()))
    {{- end }}
    - message: the {{ $hash }} and the ReplicaSet must be those in the annotation {{ $record }}
      expression: >-
        variables.attached.labels['{{ $hash }}'] == variables.hash &&
        variables.attachedOnly.all(owner,
          owner.apiVersion == 'apps/v1' && owner.kind == 'ReplicaSet' && owner.?controller.orValue(false) &&
          owner.name == variables.replicaSet && owner.uid == variables.replicaSetUid)
    # A ReplicaSet is named after its Deployment, cut short if need be, and its hash.
    - message: nodesmith may change none of a pod's owners but its ReplicaSet and that one's Deployment
      expression: >-
        size(variables.detachedOnly) <= 1 &&
        variables.detachedOnly.all(owner,
          owner.apiVersion == 'apps/v1' && owner.kind == 'Deployment' && !owner.?controller.orValue(false) &&
          (variables.replicaSet == owner.name + '-' + variables.hash ||
            size(variables.replicaSet) == 253 &&
            owner.name.startsWith(variables.replicaSet.substring(0, 252 - size(variables.hash)))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodesmith.metadata" (dict "root" $ "clusterWide" true) }}
spec:
  policyName: {{ include "nodesmith.fullname" . | quote }}
  validationActions: [Deny]
{{- end }}
